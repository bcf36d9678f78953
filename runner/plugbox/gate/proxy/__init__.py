"""Carries a sandbox's HTTP requests and tunnels to the hosts that the policy allows."""
