"""The parameter-server protocol on the user's running Ray."""
