"""Packages: sources, formats, validation, composition, export and the store."""
