"""OAuth logins to remote servers. Their tokens stay in the worker."""
