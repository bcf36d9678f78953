"""What every route needs of HTTP: access, bodies, responses, errors and the server."""
