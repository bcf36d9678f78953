"""The routes of the Unified Harness Protocol: harnesses, tasks, their sessions, files and models."""
