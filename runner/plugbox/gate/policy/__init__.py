"""Decides which hosts a sandbox may reach."""
