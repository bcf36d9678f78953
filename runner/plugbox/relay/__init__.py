"""Shares one MCP server among any number of clients, whatever revision each speaks."""
