"""Gradients and updates that touch only some rows of a table."""
