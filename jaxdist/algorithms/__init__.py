"""One file an algorithm: its rule and its public factory."""
