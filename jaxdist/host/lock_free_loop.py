"""What a worker of `fit` does under lock-free Hogwild: many steps to one compiled call."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdist import trees
from jaxdist.data import ArrayBatches
from jaxdist.host import intake
from jaxdist.host.hogwild import Hogwild
from jaxdist.host.hub import Hub
from jaxdist.host.plan import Plan
from jaxdist.host.shared import SharedParams
from jaxdist.host.worker_loop import Link
from jaxdist.job import check_loss
from jaxdist.staleness import StalenessPolicy
from jaxdist.trees import Tree

_MAX_STEPS, _MAX_BYTES = 1024, 2**22  # of one call's batches
_SECONDS = 0.05  # calls grow until they take this long, so that Ctrl-C stays quick


class SharedMemory(Hub):
    """Workers reach the parameters directly, so this only holds them."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan.workers)
        if plan.wrappers or plan.policy != StalenessPolicy():
            raise ValueError(
                "Lock-free Hogwild has no versions or windows, so it takes no policy, accumulate "
                "or skip_nonfinite. Leave them out, or use protocol='parameter_server'."
            )
        self.shared = SharedParams(plan.job.params)

    def model(self) -> Tree:
        return self.shared.snapshot()

    def arrays(self) -> dict[str, Tree]:
        state = [
            buffer.copy() for buffers in self.shared._companions.values() for buffer in buffers
        ]
        return {"center": self.shared._wide_copy(), "shared": (None,), "row_state": state}

    def load_arrays(self, arrays: dict[str, Tree]) -> None:
        self.shared._overwrite(arrays["center"])
        buffers = itertools.chain(*self.shared._companions.values())
        for buffer, saved in zip(buffers, arrays["row_state"], strict=True):
            buffer[...] = saved


class LockFreeWorker:
    def __init__(self, plan: Plan, hub: SharedMemory, worker: int, steps: int) -> None:
        rule: Any = plan.rule
        options = ("sparse_ratio", "seed", "path", "atomic", "merge_every")
        self._hogwild = Hogwild(
            hub.shared,
            rule.inner,
            worker_id=worker,
            **{name: getattr(rule, name) for name in options},
        )
        self._plan, self._id = plan, worker
        self._hogwild._steps = steps
        self._loss = lambda params, batch, step: plan.job.loss_fn(
            params, batch, *plan.job.keys(worker, step)
        )
        self._wanted = 1

    @property
    def steps(self) -> int:
        return self._hogwild._steps

    def run(self, link: Link) -> bool:
        """Trains until the run's steps are taken, or its data ends: then it returns False."""
        plan = self._plan
        for batches, count in self._chunks():
            if not (tickets := link.ledger.claim(self._id, count)):
                return True
            first, start = self.steps + 1, time.perf_counter()
            clock = (tickets.start, plan.workers)
            losses = self._hogwild._run(
                self._loss, True, plan.job.tables, batches, len(tickets), clock
            )
            if not plan.job.tolerates_nonfinite:
                for i in np.flatnonzero(~np.isfinite(losses)):
                    check_loss(self._id, first + int(i), losses[i])
            link.ledger.report(self._id, losses)
            link.hub.pushes[self._id] += len(losses)
            link.end_step()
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
        for _, alike in itertools.groupby(source(self._id, self.steps), _shapes):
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

    def figures(self) -> dict[str, Any]:
        return {"path": self._hogwild.path}

    def finish(self, link: Link) -> None:
        """Nothing is held back."""

    def state(self) -> dict[str, Tree]:
        return {"local": self._hogwild._private}

    def load(self, state: dict[str, Tree]) -> None:
        self._hogwild._private = intake.copy_to(state["local"], self._hogwild._device)


def _shapes(batch: Tree) -> list[tuple[int, ...]]:
    return [np.shape(leaf) for leaf in jax.tree.leaves(batch)]
