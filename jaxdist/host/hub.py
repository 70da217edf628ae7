"""What workers outside lockstep talk to: who takes part, who waits, and the books."""

import collections
import threading
import time
from collections.abc import Callable
from typing import Any

from jaxdist import trees
from jaxdist.host import intake
from jaxdist.trees import Tree

_COUNTERS = ("version", "pushes", "dropped", "wait_seconds", "bytes_sent", "bytes_received")


class Hub:
    """The shared side of a rule. Subclasses hold the model.

    Attributes:
        lock: Guards the books, and is notified whenever a waiting worker may be free to go.
        version: How many times the shared model has stepped.
    """

    def __init__(self, workers: int, max_lead: int | None = None) -> None:
        self.workers, self._max_lead = workers, max_lead
        self.lock = threading.Condition()
        self.live = set(range(workers))
        self.version = self.dropped = self.bytes_sent = self.bytes_received = 0
        self.wait_seconds = 0.0
        self.pushes = [0] * workers
        self._staleness: collections.Counter[int] = collections.Counter()
        self._parked: set[int] = set()

    def pull(self, worker: int, *request: Any) -> tuple[Tree, int]:
        """The model and its version. Given a `request`, a hub with tables returns only rows."""
        raise NotImplementedError

    def push(
        self, worker: int, fragment: int, message: Tree, version: int, clock: int | None
    ) -> Any:
        """Takes a message made from `version`, at step `clock` of the run's schedules."""
        raise NotImplementedError

    def model(self) -> Tree:
        """The model to evaluate. It never changes afterwards."""
        raise NotImplementedError

    def arrays(self) -> dict[str, Tree]:
        """A copy of everything but the books: "center", "shared" and maybe more."""
        raise NotImplementedError

    def load_arrays(self, arrays: dict[str, Tree]) -> None:
        raise NotImplementedError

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

    def staleness_of(self, version: int) -> int:
        if version > self.version:
            raise ValueError(
                f"A push has version {version}, but the parameters are only at {self.version}. "
                "Pass the version that pull returned."
            )
        return self.version - version

    def count_push(self, worker: int, staleness: int, message: Tree) -> None:
        self.pushes[worker] += 1
        self._staleness[staleness] += 1
        self.bytes_sent += trees.nbytes(message)
        self.lock.notify_all()

    def metrics(self) -> dict[str, Any]:
        """Pushes and drops are totals; seconds and bytes are one worker's, on average."""
        with self.lock:
            return {
                "version": self.version,
                "pushes": sum(self.pushes),
                "pushes_per_worker": list(self.pushes),
                "dropped": self.dropped,
                "staleness": dict(sorted(self._staleness.items())),
                "wait_seconds": self.wait_seconds / self.workers,
                "bytes_sent": self.bytes_sent // self.workers,
                "bytes_received": self.bytes_received // self.workers,
            }

    def books(self) -> dict[str, Any]:
        """The counters, as JSON can hold them."""
        with self.lock:
            books = {name: getattr(self, name) for name in _COUNTERS}
            return {**books, "pushes": list(self.pushes), "staleness": [*self._staleness.items()]}

    def load_books(self, books: dict[str, Any]) -> None:
        with self.lock:
            for name in _COUNTERS:
                setattr(self, name, books[name])
            self.pushes = dealt_again(books["pushes"], self.workers)
            self._staleness = collections.Counter(dict(books["staleness"]))


def dealt_again(counts: list[int], workers: int) -> list[int]:
    """`counts`, or their total shared evenly if the number of workers has changed."""
    if len(counts) == workers:
        return list(counts)
    return [(sum(counts) + worker) // workers for worker in range(workers)]


def check_encoded(words: Any, worker: int) -> None:
    if words[0]:
        raise intake.non_finite(f"What worker {worker} encoded")
