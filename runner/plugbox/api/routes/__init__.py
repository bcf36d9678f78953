"""The worker's own routes, and UHP's routes for harnesses."""
