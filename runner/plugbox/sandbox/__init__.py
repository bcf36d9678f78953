"""Sandboxes: the back ends that start one, and the guest that runs inside."""
