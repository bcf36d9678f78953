"""Turns a package's files into a plugin, for each layout."""
