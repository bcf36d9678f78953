"""The worker's own routes."""
