"""A session's data, seen from outside: workspace files and checkpoints."""
