"""Turning the `data` argument of `fit` into a stream of batches for each worker."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import jax
import numpy as np

from jaxdist import arguments, trees
from jaxdist.trees import Tree

BatchSource: TypeAlias = Callable[[int, int], Iterable[Tree]]

DEFAULT_BATCH_SIZE = 32


def batch_source(data: Tree, workers: int, batch_size: int | None, seed: int) -> BatchSource:
    """Returns `data` as a function from (worker_id, start_step) to batches."""
    if callable(data):
        if batch_size is not None:
            raise ValueError(
                "per_worker_batch_size applies only to arrays, but data is a function that makes "
                "its own batches. Leave per_worker_batch_size out."
            )
        return data
    share = _count_examples(data) // workers
    if batch_size is None:
        batch_size = max(1, min(DEFAULT_BATCH_SIZE, share))
    if arguments.whole_number("per_worker_batch_size", batch_size) > share:
        raise ValueError(
            f"data has {_count_examples(data)} examples, too few for {workers} workers with "
            f"per_worker_batch_size={batch_size}. Pass a smaller batch size or fewer workers."
        )
    return ArrayBatches(jax.tree.map(np.asarray, data), workers, batch_size, seed)


def _count_examples(data: Tree) -> int:
    leaves = {} if isinstance(data, Iterator) else trees.by_path(data)
    shapes: dict[trees.Path, tuple[int, ...]] = {
        path: getattr(leaf, "shape", ()) for path, leaf in leaves.items()
    }
    if not shapes or not all(shapes.values()):
        raise TypeError(
            "data must be a tree of arrays with examples along their first axis, or a function "
            f"data(worker_id, start_step) that returns batches, but got a {type(data).__name__}. "
            "Wrap an iterator in such a function, so that each worker gets its own."
        )
    lengths = {trees.spell(path): shape[0] for path, shape in shapes.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The arrays in data must be equally long, but have lengths {lengths}.")
    return next(iter(lengths.values()))


@dataclasses.dataclass(frozen=True)
class ArrayBatches:
    """Deals the examples into a share for each worker. After an epoch, each moves to the next one.

    So a slow worker keeps no examples from being seen. Batches run on across epochs, and none is
    dropped. A batch depends only on the seed, the worker and the step, which lets a run resume.
    """

    arrays: Tree
    workers: int
    batch_size: int
    seed: int

    def __call__(self, worker_id: int, start_step: int) -> Iterator[Tree]:
        order = self.order(worker_id, start_step)
        while True:
            yield self.take(order.take(self.batch_size))

    def take(self, rows: np.ndarray) -> Tree:
        # `take` is the faster, but it would first copy a strided array whole.
        return jax.tree.map(
            lambda x: x.take(rows, 0) if x.flags.c_contiguous else x[rows], self.arrays
        )

    def order(self, worker_id: int, start_step: int) -> "Order":
        dealt = np.random.default_rng(self.seed).permutation(_count_examples(self.arrays))
        shares = [
            dealt[(worker_id + i) % self.workers :: self.workers] for i in range(self.workers)
        ]
        return Order(shares, [self.seed, worker_id], start_step * self.batch_size)


class Order:
    """An endless stream of examples from the `skip`-th on: `shares` in turn, each time shuffled."""

    def __init__(self, shares: list[np.ndarray], seed: list[int], skip: int) -> None:
        rounds, skip = divmod(skip, sum(map(len, shares)))
        first = rounds * len(shares)
        while skip >= (size := len(shares[first % len(shares)])):
            first, skip = first + 1, skip - size
        self._epochs = (
            np.random.default_rng([*seed, epoch + 1]).permutation(shares[epoch % len(shares)])
            for epoch in itertools.count(first)
        )
        self._waiting = next(self._epochs)[skip:]

    def take(self, count: int) -> np.ndarray:
        parts, have = [self._waiting], len(self._waiting)
        while have < count:
            parts.append(next(self._epochs))
            have += len(parts[-1])
        joined = np.concatenate(parts) if len(parts) > 1 else parts[0]
        self._waiting = joined[count:]
        return joined[:count]
