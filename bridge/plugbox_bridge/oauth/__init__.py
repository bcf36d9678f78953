"""OAuth logins. Only `client` and `curl` import the MCP SDK, which takes about a second."""
