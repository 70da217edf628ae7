"""What a worker of `fit` does under lock-free Hogwild: many steps to one compiled call."""

import itertools
import time
from collections.abc import Iterator

import jax
import numpy as np

from jaxdist.asynchronous.budget import Steps
from jaxdist.asynchronous.plan import Plan
from jaxdist.asynchronous.roster import Metrics, Roster
from jaxdist.asynchronous.worker import LocalTurns
from jaxdist.base import devices, trees
from jaxdist.base.trees import Tree
from jaxdist.data import ArrayBatches
from jaxdist.job import check_loss
from jaxdist.lock_free.buffers import Buffers
from jaxdist.lock_free.stepper import Stepper
from jaxdist.rule import LockFree
from jaxdist.staleness import StalenessPolicy

_MAX_STEPS, _MAX_BYTES = 1024, 2**22  # of one call's batches
_SECONDS = 0.05  # calls grow until they take this long, so that Ctrl-C stays quick


class SharedMemory(Roster):
    """Workers reach the parameters directly, so this only holds them."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.workers)
        if plan.wrappers or plan.policy != StalenessPolicy():
            raise ValueError(
                "Lock-free Hogwild has no versions or windows, so it takes no policy, accumulate "
                "or skip_nonfinite. Leave them out, or use protocol='parameter_server'."
            )
        if plan.job.has_aux or plan.job.model_state is not None:
            raise ValueError(
                "Lock-free Hogwild takes hundreds of steps in one call, and keeps only losses. "
                "Leave has_aux and model_state out, or use protocol='parameter_server'."
            )
        self.buffers = Buffers(plan.job.params)
        # One function for all workers, so that it is compiled once.
        self.loss = lambda params, batch, worker, step: plan.job.loss(
            params, None, batch, *plan.job.keys(worker, step)
        )[0]

    def model(self) -> Tree:
        return self.buffers.snapshot()

    def arrays(self) -> dict[str, Tree]:
        state = [buffer.copy() for buffer in itertools.chain(*self.buffers.states.values())]
        return {"center": self.buffers.wide_copy(), "shared": (None,), "row_state": state}

    def load_arrays(self, arrays: dict[str, Tree]) -> None:
        self.buffers.overwrite(arrays["center"])
        buffers = itertools.chain(*self.buffers.states.values())
        for buffer, saved in zip(buffers, arrays["row_state"], strict=True):
            buffer[...] = saved


class LockFreeWorker:
    def __init__(
        self, plan: Plan, memory: SharedMemory, options: LockFree, worker: int, steps: int
    ) -> None:
        self.stepper = Stepper(memory.buffers, plan.rule, options, worker)
        self._plan, self._memory, self._id, self.stepper.steps = plan, memory, worker, steps
        self._wanted = 1
        self.marks: dict[str, float] = {}

    @property
    def steps(self) -> int:
        return self.stepper.steps

    def run(self, turns: LocalTurns) -> bool:
        """Trains until the run's steps are taken, or its data ends: then it returns False."""
        plan, budget = self._plan, turns.budget
        for batches, count in self._chunks():
            if not (tickets := budget.claim(self._id, count)):
                return True
            first, start = self.steps + 1, time.perf_counter()
            clock = (tickets.start, plan.workers)
            losses = self.stepper.run(
                self._memory.loss, True, plan.job.tables, batches, len(tickets), clock
            )
            if not plan.job.tolerates_nonfinite:
                for i in np.flatnonzero(~np.isfinite(losses)):
                    check_loss(self._id, first + int(i), losses[i])
            budget.report(self._id, Steps(losses))
            self._memory.pushes[self._id] += len(losses)
            budget.release(self._id)
            if time.perf_counter() - start < _SECONDS:
                # A sixteenth of a worker's steps at most, so that short runs are still shared.
                self._wanted = min(4 * self._wanted, _MAX_STEPS, max(1, plan.job.steps // 16))
        return False

    def _chunks(self) -> Iterator[tuple[Tree, int]]:
        """Stacked batches and their number, padded to one length so that one program serves all."""
        source = self._plan.job.batches
        if isinstance(source, ArrayBatches):
            room = self._room(source.take(np.zeros(source.batch_size, int)))
            order = source.order(self._id, self.steps)
            while True:
                count = min(self._wanted, room)
                rows = np.zeros((room, source.batch_size), np.int64)
                rows[:count] = order.take(count * source.batch_size).reshape(count, -1)
                yield source.take(rows), count
        for _, alike in itertools.groupby(source(self._id, self.steps), _types):
            for first in alike:
                room = self._room(first)
                rest = itertools.islice(alike, min(self._wanted, room) - 1)  # noqa: B031
                stacked = jax.tree.map(
                    lambda x, room=room: np.zeros((room, *np.shape(x)), trees.dtype_of(x)), first
                )
                slots, count = jax.tree.leaves(stacked), 0
                for batch in itertools.chain([first], rest):
                    for slot, leaf in zip(slots, jax.tree.leaves(batch), strict=True):
                        slot[count] = leaf
                    count += 1
                yield stacked, count

    def _room(self, batch: Tree) -> int:
        return max(
            1,
            min(_MAX_STEPS, self._plan.job.steps // 16, _MAX_BYTES // max(1, trees.nbytes(batch))),
        )

    def figures(self) -> Metrics:
        return {"path": self.stepper.path}

    def finish(self) -> None:
        """Nothing is held back."""

    def state(self) -> dict[str, Tree]:
        return {"local": self.stepper.private}

    def load(self, local: Tree) -> None:
        self.stepper.private = devices.copy_to(local, self.stepper.device)


def _types(batch: Tree) -> Tree:
    leaves, structure = jax.tree.flatten(batch)
    return structure, [(np.shape(leaf), trees.dtype_of(leaf)) for leaf in leaves]
