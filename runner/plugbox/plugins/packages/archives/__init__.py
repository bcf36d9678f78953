"""A package in a zip or tar file. No path of an archive ever reaches a file system."""
