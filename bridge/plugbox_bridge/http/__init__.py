"""HTTP for one origin, on libcurl."""
