"""Reads, composes and exports configurations."""
