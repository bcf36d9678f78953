"""The HTTP worker: thin routes over the library."""
