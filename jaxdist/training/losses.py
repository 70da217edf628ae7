"""Reading the losses of `fit` in lockstep without making the devices wait for the host."""

import array
import time

import jax
import numpy as np

from jaxdist.base import processes
from jaxdist.base.trees import Tree
from jaxdist.job import Job, check_loss
from jaxdist.training import audit
from jaxdist.training.report import Reporter, Views, mean_aux
from jaxdist.workers import Workers

SLOTS = 128  # each step writes its loss into a ring of this many, on the device; a fault follows
_SECONDS = 0.05  # of steps that the host may run ahead, so that a NaN or Ctrl-C shows soon
# Past 32 queued programs, XLA's CPU threads wait for room, and none is left to end a collective.
_QUEUED = 8


class Losses:
    def __init__(
        self, job: Job, workers: Workers, reporter: Reporter, views: Views, start: int
    ) -> None:
        self._job, self._workers, self._reporter, self._views = job, workers, reporter, views
        self._read, self._read_at, self._window = start, time.perf_counter(), 1
        self._widest = SLOTS // 2 if workers.mesh.size == 1 else _QUEUED
        # Processes must see a NaN at the same step, or one would wait in a collective for ever.
        if len(workers.local) < workers.size:
            self._widest = 1
        self._own = array.array("d")

    def keep_up(self, step: int, ring: jax.Array) -> None:
        """Reads now and then. `step` is one that the devices have a successor to work on after."""
        if step - self._read >= self._window:
            self.read(step, ring)
            since, self._read_at = self._read_at, time.perf_counter()
            quick = self._read_at - since < _SECONDS
            self._window = min(2 * self._window, self._widest) if quick else -(-self._window // 2)

    def read(self, step: int, ring: jax.Array, aux: Tree = None) -> None:
        """Waits for the losses up to `step`, and reports that step."""
        if step == self._read:
            return
        own = processes.local_part(ring)
        if fault := int(own[0, SLOTS]):
            audit.raise_for(fault, self._job.params)
        table = own[:, :SLOTS].take(range(self._read, step), 1, mode="wrap").T
        if not (self._job.tolerates_nonfinite or np.isfinite(table).all()):
            row, column = np.argwhere(~np.isfinite(table))[0]
            check_loss(self._workers.local[column], self._read + row + 1, table[row, column])
        self._own.frombytes(table.astype(float).tobytes())
        self._read, latest = step, table[-1].tolist()
        aux = mean_aux(jax.tree.map(processes.local_part, aux)) if self._reporter.callback else None
        self._reporter.finish_step(step, sum(latest) / len(latest), aux, self._views)

    def collect(self) -> None:
        """Across processes this is a collective, which a local step must not need."""
        workers = self._workers
        table = np.array(self._own).reshape(-1, len(workers.local))
        table = processes.join_columns(table, workers.local, workers.size)
        self._reporter.add_losses(np.tile(np.arange(workers.size), len(table)), table.ravel())
        del self._own[:]
