"""The HTTP API and the MCP server: one set of operations, for other programs and for agents."""
