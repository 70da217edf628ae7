"""Exchanges beside the user's own step."""
