"""`plugbox.lock`: what a team has reviewed, how that differs from what would run now, and running only that."""
