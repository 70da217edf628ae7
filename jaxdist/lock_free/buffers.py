"""One copy of the parameters in host memory, for many threads."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxdist.base import devices, trees
from jaxdist.base.trees import Tree

_CACHE_LINE = 64


class Buffers:
    """The parameters in float32 at least, and the optimizer state that their workers share."""

    def __init__(self, params: Tree) -> None:
        self.like = devices.shapes_of(params)
        self.parameters = [aligned_copy(leaf) for leaf in jax.tree.leaves(trees.widen(params))]
        self.states: dict[Hashable, list[np.ndarray]] = {}
        self.lock = threading.RLock()
        # The Hogwild workers that are alive, and what they have compiled.
        self.writers: weakref.WeakSet[object] = weakref.WeakSet()
        self.programs: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def snapshot(self) -> Tree:
        return trees.keep_dtypes(self.wide_copy(), self.like)

    def wide_copy(self) -> Tree:
        with self.lock:
            copies = [buffer.copy() for buffer in self.parameters]
        return jax.tree.unflatten(jax.tree.structure(self.like), copies)

    def overwrite(self, params: Tree) -> None:
        values = [np.asarray(leaf) for leaf in jax.tree.leaves(params)]
        with self.lock:
            for buffer, value in zip(self.parameters, values, strict=True):
                buffer[...] = value

    def state(self, key: Hashable, create: Callable[[], list[jax.Array]]) -> list[np.ndarray]:
        """Optimizer state that all workers with the same `key` share."""
        with self.lock:
            if key not in self.states:
                self.states[key] = [aligned_copy(leaf) for leaf in trees.widen(create())]
            return self.states[key]


def aligned_copy(leaf: jax.Array) -> np.ndarray:
    """Starting on a cache line, so that threads on different rows share as few as can be."""
    raw = np.empty(leaf.nbytes + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    buffer = raw[start : start + leaf.nbytes].view(leaf.dtype).reshape(leaf.shape)
    buffer[...] = np.asarray(leaf)
    return buffer
