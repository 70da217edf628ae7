"""One copy of the parameters in host memory, for many threads."""

import threading
from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxdist import trees
from jaxdist.host import intake
from jaxdist.trees import Tree

_CACHE_LINE = 64


class SharedParams:
    """The model that `ElasticAveraging` and `Hogwild` workers share, kept in float32 at least.

    Args:
        params: The initial parameters. They are copied.
    """

    def __init__(self, params: Tree) -> None:
        self._like = intake.shapes_of(params)
        self._buffers = [aligned_copy(leaf) for leaf in jax.tree.leaves(trees.widen(params))]
        self._companions: dict[Hashable, list[np.ndarray]] = {}
        self._lock = threading.RLock()

    def snapshot(self) -> Tree:
        """A copy, typed like the initial parameters, that never changes afterwards.

        It shows each elastic exchange whole or not at all. Hogwild writes do not wait for it.
        """
        return trees.keep_dtypes(self._wide_copy(), self._like)

    def _wide_copy(self) -> Tree:
        with self._lock:
            copies = [buffer.copy() for buffer in self._buffers]
        return jax.tree.unflatten(jax.tree.structure(self._like), copies)

    def _overwrite(self, params: Tree) -> None:
        values = [np.asarray(leaf) for leaf in jax.tree.leaves(params)]
        with self._lock:
            for buffer, value in zip(self._buffers, values, strict=True):
                buffer[...] = value

    def _companion(self, key: Hashable, create: Callable[[], list[jax.Array]]) -> list[np.ndarray]:
        """Optimizer state that all workers with the same `key` share."""
        with self._lock:
            if key not in self._companions:
                self._companions[key] = [aligned_copy(leaf) for leaf in trees.widen(create())]
            return self._companions[key]


def aligned_copy(leaf: jax.Array) -> np.ndarray:
    """Starting on a cache line, so that threads on different rows share as few as can be."""
    raw = np.empty(leaf.nbytes + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    buffer = raw[start : start + leaf.nbytes].view(leaf.dtype).reshape(leaf.shape)
    buffer[...] = np.asarray(leaf)
    return buffer
