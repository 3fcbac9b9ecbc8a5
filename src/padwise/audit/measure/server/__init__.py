"""Compare a running server with the model that it is meant to serve."""
