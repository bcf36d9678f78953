"""The `plugbox` command: parse, call the library, print."""
