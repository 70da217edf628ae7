"""One worker's steps on shared buffers, by the kernel or by a replica that is merged."""

import math
from collections.abc import Hashable

import jax
import numpy as np

from jaxdist.base import devices, finite
from jaxdist.base.trees import Tree
from jaxdist.kernel import library
from jaxdist.lock_free import views
from jaxdist.lock_free.buffers import Buffers
from jaxdist.lock_free.merged_replica import ON_DEVICE, MergedReplica
from jaxdist.lock_free.programs import Loss, Programs
from jaxdist.lock_free.row_step import Memory, RowStep, rows_of
from jaxdist.rule import LockFree, Rule
from jaxdist.sparse.program import Patterns

_MIN_PERIOD_FOR_TWO = 32


class Stepper:
    """Use it from one thread. Live steppers of one `kind` must step alike: they share programs.

    Attributes:
        path: "native" or "replicas".
        private: The optimizer state that is this worker's own, on its `device`.
    """

    def __init__(
        self, shared: Buffers, rule: Rule, options: LockFree, worker: int, kind: Hashable = None
    ) -> None:
        self.row_step = step = RowStep(rule, options.inner, shared.like)
        state = shared.state(step.state_key, lambda: step.init(shared.snapshot())[0])
        self._buffers, self._merge_every = [*shared.parameters, *state], options.merge_every
        self.path = _choose_path(options.path, self._buffers)
        if self.path == "native":
            self.device = jax.local_devices(backend="cpu")[0]
            self._view = views.View(self._buffers, options.atomic)
            memory = Memory(self._view.read, views.write)
        else:
            self.device, memory = devices.device_for(worker), ON_DEVICE
            self._replica = MergedReplica(shared, self._buffers, self.device)
        self.private = devices.copy_to(step.init_private(shared.parameters), self.device)
        self.steps, self._worker, self._shared = 0, worker, shared
        with shared.lock:
            programs = Programs(step, memory, self.device)
            self._programs = shared.programs.setdefault((kind, self.path), programs)
            shared.writers.add(self)

    def step(self, grads: Tree) -> None:
        leaves = devices.to_device(self.row_step.leaves_of(grads), self.device)
        given = self.private, leaves, self._worker, self.steps
        if self.path == "native":
            token, private = self._programs.one_step(self._view.start, *given)
            if np.asarray(token)[1]:
                raise finite.non_finite("The step")
        else:
            values = self._replica.read(self.row_step.reads(jax.device_get(rows_of(leaves))))
            writes, private = self._programs.writes(values, *given)
            self._replica.write(writes)
        self.private, self.steps = private, self.steps + 1

    def run(
        self,
        loss_fn: Loss,
        takes_step: bool,
        tables: Patterns | None,
        batches: Tree,
        count: int,
        clock: tuple[int, int] | None,
    ) -> np.ndarray:
        """The first `count` batches. `clock` is the run's steps so far, and its workers."""
        if not count:
            return np.zeros(0, np.float32)
        tables = tuple(tables) if isinstance(tables, list) else tables
        with self._shared.lock:
            loop = self._programs.loop(loss_fn, takes_step, tables)
        when = self._worker, self.steps, clock
        batches, private = jax.device_put(batches, self.device), self.private
        if self.path == "native":
            token, private, losses = loop(self._view.start, private, batches, (0, count), *when)
            if refused := np.asarray(token)[1]:
                raise finite.non_finite(f"The update of {refused} of the {count} steps")
            parts = [np.asarray(losses)[:count]]
        else:
            parts, period = [], self._merge_every or self._merge_period(batches)
            for start in range(0, count, period):
                stop, replica = min(start + period, count), self._replica.check_out()
                replica, private, losses = loop(replica, private, batches, (start, stop), *when)
                self._replica.merge(replica)
                parts.append(np.asarray(losses)[start:stop])
        self.private, self.steps = private, self.steps + count
        return np.concatenate(parts)

    def _merge_period(self, batches: Tree) -> int:
        """For two replicas, long enough that a merge's pass over every table costs no more than
        the steps. More replicas overshoot together on hot rows, so each further one shortens it.
        """
        lookups = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(batches))
        rows = max(len(buffer) if buffer.ndim else 1 for buffer in self._buffers)
        for_two = max(_MIN_PERIOD_FOR_TWO, rows // max(1, lookups))
        return math.ceil(for_two / max(1, 2 * len(self._shared.writers) - 3))


def _choose_path(path: str, buffers: list[np.ndarray]) -> str:
    if path == "replicas" or (path == "auto" and jax.default_backend() != "cpu"):
        return "replicas"
    obstacle = library.obstacle()
    if any(buffer.dtype.kind != "f" for buffer in buffers):
        obstacle = "the kernel takes only real floating-point parameters and state"
    if path == "native" and obstacle:
        raise ValueError(f"path='native' cannot run: {obstacle}. path='replicas' needs no kernel.")
    return "replicas" if obstacle else "native"
