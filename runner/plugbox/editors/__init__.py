"""Connects editors and agent clients to Plugbox, through their own config files."""
