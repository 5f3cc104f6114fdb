"""The database: what is stored, and the queue."""
