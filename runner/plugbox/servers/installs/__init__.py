"""Prepared installs and remembered tool lists: what lets a published server start at once in a new session."""
