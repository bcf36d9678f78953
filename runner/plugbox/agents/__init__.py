"""One adapter per agent client: its config, its command line, its events."""
