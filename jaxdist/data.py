"""Turning the `data` argument of `fit` into a stream of batches for each worker."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from jaxdist.base import arguments, trees
from jaxdist.base.trees import Tree
from jaxdist.iterables import Dealer, gives_batches, unmasked

BatchSource: TypeAlias = Callable[[int, int], Iterable[Tree]]

DEFAULT_BATCH_SIZE = 32


def batch_source(data: Tree, workers: int, batch_size: int | None, seed: int) -> BatchSource:
    """Returns `data` as a function from (worker_id, start_step) to batches."""
    if callable(data) or gives_batches(data):
        if batch_size is not None:
            raise ValueError(
                "per_worker_batch_size applies only to arrays, but this data makes its own "
                "batches. Leave per_worker_batch_size out."
            )
        return data if callable(data) else Dealer(data)
    share = _count_examples(unmasked(data)) // workers
    if batch_size is None:
        batch_size = max(1, min(DEFAULT_BATCH_SIZE, share))
    if (batch_size := arguments.whole_number("per_worker_batch_size", batch_size)) > share:
        raise ValueError(
            f"data has {_count_examples(data)} examples, too few for {workers} workers with "
            f"per_worker_batch_size={batch_size}. Pass a smaller batch size or fewer workers."
        )
    return ArrayBatches(jax.tree.map(np.asarray, data), workers, batch_size, seed)


def _count_examples(data: Tree) -> int:
    leaves = trees.by_path(data)
    shapes: dict[trees.Path, tuple[int, ...]] = {
        path: getattr(leaf, "shape", ()) for path, leaf in leaves.items()
    }
    if not shapes or not all(shapes.values()):
        raise TypeError(
            "data must be a tree of arrays with examples along their first axis, an iterator of "
            "batches, or a function data(worker_id, start_step) that returns one, but got a "
            f"{type(data).__name__}. For a list of batches, pass iter(batches)."
        )
    lengths = {trees.spell(path): shape[0] for path, shape in shapes.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arrays in data must be equally long, but have lengths {lengths}.")
    return next(iter(lengths.values()))


class Leg(NamedTuple):
    """A stretch of a run with one batch size and worker count: each worker's steps at its ends."""

    batch_size: int | None
    first: list[int]
    last: list[int]


class ArrayBatches:
    """Deals the examples into a share for each worker. After an epoch, each moves to the next one.

    So a slow worker keeps no examples from being seen. Batches run on across epochs, and none is
    dropped. A batch depends only on the seed, the run's `legs`, the worker and the step, which lets
    a run resume. A new leg begins with the examples that the open epoch still lacks.
    """

    def __init__(
        self, arrays: Tree, workers: int, batch_size: int, seed: int, legs: Sequence[Leg] = ()
    ) -> None:
        self._arrays, self.batch_size, self._seed = arrays, batch_size, seed
        self.legs = legs or [Leg(batch_size, [0] * workers, [0] * workers)]
        self._dealt = np.random.default_rng(seed).permutation(_count_examples(arrays))
        self._owed = self._dealt[:0]
        seen = np.zeros(len(self._dealt), np.int32)
        for number, (size, first, last) in enumerate(self.legs[:-1]):
            for worker, steps in enumerate(np.subtract(last, first)):
                self._stream(number, worker).tally(seen, steps * (size or 0))
            lacking = np.flatnonzero(seen < seen.mean())
            self._owed = np.random.default_rng([seed, number]).permutation(lacking)

    def after(self, legs: Sequence[Leg]) -> "ArrayBatches":
        return ArrayBatches(self._arrays, len(legs[-1].first), self.batch_size, self._seed, legs)

    def __call__(self, worker_id: int, start_step: int) -> Iterator[Tree]:
        order = self.order(worker_id, start_step)
        while True:
            yield self.take(order.take(self.batch_size))

    def take(self, rows: np.ndarray) -> Tree:
        # `take` is the faster, but it would first copy a strided array whole.
        return jax.tree.map(
            lambda x: x.take(rows, 0) if x.flags.c_contiguous else x[rows], self._arrays
        )

    def order(self, worker_id: int, start_step: int) -> "Order":
        skip = (start_step - self.legs[-1].first[worker_id]) * self.batch_size
        return Order(self._stream(len(self.legs) - 1, worker_id).runs(skip))

    def _stream(self, leg: int, worker: int) -> "_Stream":
        workers = len(self.legs[leg].first)
        return _Stream(self._owed[worker::workers], self._dealt, worker, workers, self._seed, leg)


class _Stream(NamedTuple):
    """One worker's examples in one leg: what is `owed`, then the shares in turn, each shuffled."""

    owed: np.ndarray
    dealt: np.ndarray
    worker: int
    workers: int
    seed: int
    leg: int

    def runs(self, skip: int) -> Iterator[np.ndarray]:
        yield self.owed[skip:]
        rounds, skip = divmod(max(0, skip - len(self.owed)), len(self.dealt))
        for epoch in itertools.count(rounds * self.workers):
            share = self.dealt[(self.worker + epoch) % self.workers :: self.workers]
            if skip < len(share):
                entropy = [self.seed, self.worker, epoch + 1, self.leg][: 4 if self.leg else 3]
                yield np.random.default_rng(entropy).permutation(share)[skip:]
            skip = max(0, skip - len(share))

    def tally(self, seen: np.ndarray, count: int) -> None:
        """Adds to `seen` how often each example is among the first `count`."""
        seen[self.owed[:count]] += 1
        rounds, rest = divmod(max(0, count - len(self.owed)), len(self.dealt))
        seen += rounds
        seen[Order(self.runs(count - rest)).take(rest)] += 1


class Order:
    """Runs of example numbers, to be taken in any amounts."""

    def __init__(self, runs: Iterator[np.ndarray]) -> None:
        self._runs, self._waiting = runs, next(runs)

    def take(self, count: int) -> np.ndarray:
        parts, have = [self._waiting], len(self._waiting)
        while have < count:
            parts.append(next(self._runs))
            have += len(parts[-1])
        joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
        self._waiting = joined[count:]
        return joined[:count]
