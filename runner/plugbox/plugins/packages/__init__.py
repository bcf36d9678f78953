"""Reads a package's files from a folder, an archive, git or a file list, and stores them."""
