"""Saving training state with Orbax, and changing its number of workers."""

from jaxdist.checkpoint.resizing import resize
from jaxdist.checkpoint.storage import restore, save

__all__ = ["resize", "restore", "save"]
