"""A sandboxed runner for agent plugins."""
