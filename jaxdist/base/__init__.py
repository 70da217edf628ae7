"""Helpers that know no rule."""
