"""Lends a sandbox a model's API, and keeps the key outside."""
