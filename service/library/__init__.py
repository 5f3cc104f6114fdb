"""Using the service from a script or a command, with or without a server."""
