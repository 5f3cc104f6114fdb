"""Storage and interfaces: the database, the queue, workers, REST, MCP and the dashboard."""
