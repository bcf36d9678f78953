"""A bridge from MCP over SSE or Streamable HTTP to stdio."""
