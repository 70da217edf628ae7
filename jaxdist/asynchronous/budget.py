"""The steps that a run's workers share, and the losses that they report."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxdist.base.trees import Tree


class Steps(NamedTuple):
    """Consecutive steps of one worker: each one's loss and any `aux`, and the state after them."""

    losses: list[float] | np.ndarray = []  # noqa: RUF012
    aux: list[Tree] = []  # noqa: RUF012
    model_state: Tree = None

    def then(self, later: "Steps") -> "Steps":
        return Steps([*self.losses, *later.losses], self.aux + later.aux, later.model_state)


class Report(NamedTuple):
    worker: int
    steps: Steps


class Budget:
    """Hands out `total` steps, of which each worker has `done` some already.

    Claims wait while more than `backlog` losses are unread, so that a reader keeps up.
    """

    def __init__(self, total: int, done: list[int], backlog: float = math.inf) -> None:
        self._total, self.done, self._backlog = total, list(done), backlog
        self._changed = threading.Condition()
        self._held: dict[int, int] = {}
        self._reports: list[Report] = []
        self._read, self._paused, self._stopped = sum(done), False, False

    def claim(self, worker: int, count: int, *, wait: bool = True) -> range:
        """Up to `count` steps, numbered across the run. The worker is busy until its `release`."""
        with self._changed:
            if wait:
                self.wait_until_open()
            first = sum(self.done) + sum(self._held.values())
            granted = 0 if self._stopped else max(0, min(count, self._total - first))
            self._held[worker] = self._held.get(worker, 0) + granted
            return range(first, first + granted)

    def wait_until_open(self) -> None:
        with self._changed:
            self._changed.wait_for(self._is_open)

    def _is_open(self) -> bool:
        return self._stopped or not (self._paused or sum(self.done) - self._read > self._backlog)

    def report(self, worker: int, steps: Steps) -> None:
        with self._changed:
            if count := len(steps.losses):
                self._reports.append(Report(worker, steps))
                self.done[worker] += count
                self._held[worker] -= count
                if self._backlog < math.inf:
                    self._changed.notify_all()

    def release(self, worker: int) -> None:
        """Gives back the steps that `worker` has claimed and not reported."""
        with self._changed:
            self._held.pop(worker, None)
            if self._paused or self._stopped:
                self._changed.notify_all()

    def drain(self, patience: float) -> list[Report]:
        """The new reports. Calling it again says that the previous ones have been dealt with."""
        with self._changed:
            self._read = sum(self.done) - sum(len(r.steps.losses) for r in self._reports)
            self._changed.notify_all()
            if patience and not (self._reports and self._backlog < math.inf):
                self._changed.wait(patience)
            reports, self._reports = self._reports, []
            return reports

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()

    def wait_until_idle(self, timeout: float | None) -> bool:
        """After `stop`: whether every worker is between two steps."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._held, timeout)

    @contextlib.contextmanager
    def paused(self) -> Iterator[bool]:
        """Holds every worker between two steps. Yields False if the run stopped instead."""
        try:
            with self._changed:
                self._paused = True
                self._changed.wait_for(lambda: self._stopped or not self._held)
            yield not self._stopped
        finally:
            with self._changed:
                self._paused = False
                self._changed.notify_all()
