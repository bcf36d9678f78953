"""Starts a session's MCP servers, and keeps them running."""
