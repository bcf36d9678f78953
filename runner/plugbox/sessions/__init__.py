"""Runner and Session: lifecycle, turns, files and checkpoints."""
