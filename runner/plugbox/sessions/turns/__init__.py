"""One agent turn: its options, its course and its events."""
