"""The connection, the tables and their upgrades."""
