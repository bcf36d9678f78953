"""Answers a sandbox's DNS queries, for programs that ignore proxy variables."""
