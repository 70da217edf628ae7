"""Wall time to the same held-out loss, over a slow link and a fast one."""
