"""One agent turn: its options, how it runs, and its events."""
