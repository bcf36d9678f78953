"""The operator's grants, secrets and certificate authorities."""
