"""Each server of a session over Streamable HTTP, in every revision of MCP."""
