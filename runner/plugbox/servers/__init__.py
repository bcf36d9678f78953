"""MCP servers: launch plans, supervision and the relay."""
