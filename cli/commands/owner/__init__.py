"""The commands of whoever runs a server and keeps its database."""
