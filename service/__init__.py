"""Memory and doors: database, queue, workers, REST, MCP and dashboard."""
