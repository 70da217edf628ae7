"""An iterable of whole batches as `fit`'s data. Its place is the number of batches trained on."""

import collections
import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from jaxdist.base.trees import Leaf, Tree

# An iterator that is passed again, to carry a run on, must not have its past skipped twice.
_read_before: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
_END = object()


def gives_batches(data: object) -> bool:
    """Whether `data` is an iterable, and neither an array, a tree, a function nor a file's name."""
    other = callable(data) or hasattr(data, "shape") or isinstance(data, str | bytes)
    return isinstance(data, Iterable) and not (other or jax.tree_util.is_tree_node(type(data)))


def unmasked(data: Tree) -> Tree:
    for leaf in jax.tree.leaves(data):
        if np.ma.is_masked(leaf):
            raise ValueError(
                "data has a masked array, and training would read the values under its mask. Drop "
                "those examples, or pass x.filled(...) and the mask as two arrays."
            )
    return data


class Dealer:
    """Reads `data`, and hands its batches to whichever worker is next."""

    def __init__(self, data: Iterable[Tree]) -> None:
        self._data, self._lock = data, threading.Lock()
        self._opened: list[Iterator[Tree]] = []
        self._dealt: Iterator[Tree] = iter(())
        self._waiting: collections.deque[Tree] = collections.deque()
        self._read = self._unread = 0
        with contextlib.suppress(TypeError):  # no weak reference can be had to it
            self._read = _read_before.get(data, 0)

    def between(self, start: int, stop: int) -> Iterator[Tree]:
        """The batches with these numbers. None past `stop` is read."""
        if (batches := iter(self._data)) is not self._data:
            self._opened.append(batches)
            self._read = 0
        skip = max(0, start - self._read)
        for batch in itertools.islice(self._counted(batches), skip, skip + stop - start):
            yield jax.tree.map(_own, unmasked(batch))

    def _counted(self, batches: Iterator[Tree]) -> Iterator[Tree]:
        for batch in batches:
            self._read += 1
            yield batch

    def deal(self, start: int, stop: int) -> None:
        self._dealt, self._unread = self.between(start, stop), stop - start

    def __call__(self, worker_id: int, start_step: int) -> Iterator[Tree]:
        while True:
            with self._lock:
                batch = next(self._dealt, _END)
            if batch is _END:
                return
            yield batch

    def offers(self) -> Iterator[Callable[[], Tree]]:
        """Each is good for the oldest batch in hand, so those trained on are always the first."""
        while True:
            with self._lock:
                if self._unread:  # else the run's other steps are spoken for, and no claim succeeds
                    if (batch := next(self._dealt, _END)) is _END:
                        return
                    self._waiting.append(batch)
                    self._unread -= 1
            yield self._waiting.popleft

    def close(self) -> None:
        """Ends the iterators that were made here, and so a loader's threads."""
        for batches in self._opened:
            with contextlib.suppress(ValueError):  # a generator that a stuck worker is still in
                getattr(batches, "close", tuple)()
        if not self._opened:
            with contextlib.suppress(TypeError):
                _read_before[self._data] = self._read
        self._opened, self._dealt = [], iter(())


def _own(leaf: Leaf) -> Leaf:
    """A loader may fill the same buffer again while this batch waits."""
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf).copy()
