"""The tools that a model works with. MCP clients and the loop's own conversations get the same ones."""
