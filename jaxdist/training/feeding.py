"""The batches of `fit` in lockstep, stacked over this process's workers."""

import itertools
import warnings
from collections.abc import Iterator

import jax
import numpy as np

from jaxdist.base import trees
from jaxdist.base.trees import Tree
from jaxdist.data import ArrayBatches
from jaxdist.iterables import Dealer, unmasked
from jaxdist.job import Job
from jaxdist.workers import Workers, placing

_MAX_STEPS, _MAX_BYTES = 128, 2**20  # of one worker's batches that go to its device together


class Feed:
    """A step gets its batches, or if they are small and from arrays, those of `room` steps."""

    def __init__(self, job: Job, workers: Workers) -> None:
        self._workers, self.room = workers, 1
        if isinstance(source := job.batches, ArrayBatches):
            size = trees.nbytes(source.take(np.zeros(source.batch_size, int)))
            self.room = max(1, min(_MAX_STEPS, _MAX_BYTES // max(1, size)))

    def pick(self, batches: Tree, taken: jax.Array) -> Tree:
        """In the step, one worker's batch."""
        if self.room == 1:
            return batches
        # The barrier has XLA compile the step as it would for a batch that came alone.
        return jax.lax.optimization_barrier(jax.tree.map(lambda x: x[taken % self.room], batches))

    def starting_at(self, job: Job, start: int) -> Iterator[Tree]:
        source, workers = job.batches, self._workers
        if isinstance(source, ArrayBatches):
            return itertools.islice(self._from_arrays(source, start), job.steps - start)
        stacked = self._split if isinstance(source, Dealer) else self._stacked
        batches = stacked(job, start)
        # To one device, jit moves them faster itself.
        return batches if workers.mesh.size == 1 else map(workers.place, batches)

    def _from_arrays(self, source: ArrayBatches, start: int) -> Iterator[Tree]:
        orders, past = [source.order(i, start) for i in self._workers.local], start % self.room
        while True:
            count = self.room - past
            rows = np.zeros((len(orders), self.room, source.batch_size), np.int64)
            for own, order in zip(rows, orders, strict=True):
                own[past:] = order.take(count * source.batch_size).reshape(count, -1)
            batches = source.take(rows if self.room > 1 else rows[:, 0])
            yield from itertools.repeat(self._workers.place(batches), count)
            past = 0

    def _split(self, job: Job, start: int) -> Iterator[Tree]:
        assert isinstance(job.batches, Dealer)
        workers, step = self._workers, start
        for batch in job.batches.between(start, job.steps):
            shares = placing.split(batch, workers.size)
            whole = len(workers.local) == workers.size
            yield shares if whole else jax.tree.map(lambda x: x[np.array(workers.local)], shares)
            step += 1
        if start < step < job.steps:
            warnings.warn(f"data ran out after {step} of {job.steps} steps.", stacklevel=2)

    def _stacked(self, job: Job, start: int) -> Iterator[Tree]:
        workers = self._workers
        streams = {worker: iter(job.batches(worker, start)) for worker in workers.local}
        for step in range(start, job.steps):
            batches = []
            for worker, stream in streams.items():
                try:
                    batches.append(unmasked(next(stream)))
                except StopIteration:
                    message = f"Worker {worker} ran out of data after {step} of {job.steps} steps."
                    if len(streams) < workers.size:  # other processes would not know
                        raise ValueError(
                            f"{message} data(worker_id, start_step) must yield more."
                        ) from None
                    if step > start:
                        warnings.warn(
                            f"{message} In lockstep that ends the run for all.", stacklevel=2
                        )
                    return
                except Exception as error:
                    error.add_note(f"Raised on worker {worker}, at its step {step + 1}.")
                    raise
            try:
                stacked = jax.tree.map(lambda *leaves: np.array(leaves), *batches)
            except ValueError as error:
                shapes = [jax.tree.map(np.shape, batch) for batch in batches]
                raise ValueError(
                    f"The workers' batches differ at step {step + 1}: {shapes}. In lockstep they "
                    "must have the same shapes: drop or pad short batches."
                ) from error
            yield stacked
