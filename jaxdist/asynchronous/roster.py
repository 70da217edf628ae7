"""Who takes part in a run outside lockstep, who has to wait, and the books of what they did."""

import collections
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

from jaxdist.base.trees import Json

Metrics: TypeAlias = dict[str, Json]

_COUNTERS = ("version", "dropped", "wait_seconds", "bytes_sent", "bytes_received", "latest_step")


class Roster:
    """The base of whatever holds the center.

    Attributes:
        lock: Guards the books, and is notified whenever a waiting worker may be free to go.
        version: How many times the shared model has stepped.
        latest_step: The step of the worker who pushed last.
    """

    def __init__(self, workers: int, max_lead: int | None = None) -> None:
        self.workers, self._max_lead = workers, max_lead
        self.lock = threading.Condition()
        self.live = set(range(workers))
        self.version = self.dropped = self.bytes_sent = self.bytes_received = self.latest_step = 0
        self.wait_seconds = 0.0
        self.pushes = [0] * workers
        self.staleness: collections.Counter[int] = collections.Counter()
        self._parked: set[int] = set()

    def settle(self) -> None:
        """Applies whatever is still held back, at the end of a run."""

    def holds_push_of(self, worker: int) -> bool:
        """Whether a push of `worker` is waiting for a quorum."""
        return False

    def leave(self, worker: int) -> None:
        with self.lock:
            self.live.discard(worker)
            self.lock.notify_all()

    def dismiss(self) -> None:
        """Ends every wait."""
        with self.lock:
            self.live.clear()
            self.lock.notify_all()

    def wait(self, worker: int, *, for_quorum: bool = True) -> None:
        """Blocks until `worker` may take another step, or has left."""
        with self.lock:
            if for_quorum and self.holds_push_of(worker):
                # A parked worker cannot catch up, so nobody may wait for it to.
                self._parked.add(worker)
                self.lock.notify_all()
                self._wait_for(worker, lambda: not self.holds_push_of(worker))
                self._parked.discard(worker)
            if self._max_lead is not None:
                self._wait_for(worker, lambda: self._lead(worker) <= (self._max_lead or 0))

    def _lead(self, worker: int) -> int:
        stuck = {other for other in self._parked if self.holds_push_of(other)}
        return self.pushes[worker] - min(self.pushes[w] for w in self.live - stuck | {worker})

    def _wait_for(self, worker: int, ready: Callable[[], bool]) -> None:
        if not ready():
            start = time.perf_counter()
            self.lock.wait_for(lambda: worker not in self.live or ready())
            self.wait_seconds += time.perf_counter() - start

    def metrics(self) -> Metrics:
        """Pushes and drops are totals; seconds and bytes are one worker's, on average."""
        with self.lock:
            return {
                "version": self.version,
                "pushes": sum(self.pushes),
                "pushes_per_worker": list(self.pushes),
                "dropped": self.dropped,
                "staleness": dict(sorted(self.staleness.items())),
                "wait_seconds": self.wait_seconds / self.workers,
                "bytes_sent": self.bytes_sent // self.workers,
                "bytes_received": self.bytes_received // self.workers,
            }

    def books(self) -> Json:
        """The counters, as JSON can hold them."""
        with self.lock:
            books = {name: getattr(self, name) for name in _COUNTERS}
            return {**books, "pushes": list(self.pushes), "staleness": [*self.staleness.items()]}

    def load_books(self, books: Json) -> None:
        with self.lock:
            for name in _COUNTERS:
                setattr(self, name, books.get(name, 0))
            self.pushes = dealt_again(books["pushes"], self.workers)
            self.staleness = collections.Counter(dict(books["staleness"]))


def dealt_again(counts: list[int], workers: int) -> list[int]:
    """`counts`, or their total shared evenly if the number of workers has changed."""
    if len(counts) == workers:
        return list(counts)
    return [(sum(counts) + worker) // workers for worker in range(workers)]
