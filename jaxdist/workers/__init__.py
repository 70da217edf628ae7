"""Placing workers on devices, and mapping a step over them."""

from jaxdist.workers.workers import Workers, spread

__all__ = ["Workers", "spread"]
