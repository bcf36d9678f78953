"""Several workers behind one Service."""
