"""The driver without an exchange: threads write straight into shared buffers."""
