"""The way out of a sandbox: egress policy and credentials."""
