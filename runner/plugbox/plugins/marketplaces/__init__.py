"""Catalogues of plugins: marketplaces, and MCP registries."""
