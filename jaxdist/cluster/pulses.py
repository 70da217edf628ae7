"""The server's record of how long each worker has gone without calling it."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple


class Pulse(NamedTuple):
    """One incarnation of a worker, in seconds. Time spent waiting on the server is no silence."""

    joined: bool
    silence: float
    worked: float  # from its first call to its latest


class Vitals(NamedTuple):
    """Every worker's pulse, and the longest silences that ended in a call."""

    pulses: dict[int, Pulse]
    longest_start: float
    longest_step: float
    has_pushes: bool


@dataclasses.dataclass
class _Record:
    incarnation: int
    heard: float
    joined: float | None = None
    open_calls: int = 0


class Pulses:
    """Has a lock of its own, so that a call counts as heard while it queues for the server's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._records: dict[int, _Record] = {}
        self._longest_start = self._longest_step = 0.0

    def expect(self, worker: int, incarnation: int) -> None:
        with self._lock:
            self._records[worker] = _Record(incarnation, time.monotonic())

    @contextlib.contextmanager
    def call(self, worker: int, incarnation: int) -> Iterator[None]:
        with self._lock:
            record, now = self._records[worker], time.monotonic()
            if record.incarnation != incarnation:  # it says nothing about its replacement
                record = _Record(incarnation, now)
            elif record.joined is None:
                record.joined = now
                self._longest_start = max(self._longest_start, now - record.heard)
            elif not record.open_calls:
                self._longest_step = max(self._longest_step, now - record.heard)
            record.open_calls += 1
        try:
            yield
        finally:
            with self._lock:
                record.open_calls -= 1
                record.heard = time.monotonic()

    def vitals(self, has_pushes: bool) -> Vitals:
        with self._lock:
            now = time.monotonic()
            pulses = {
                worker: Pulse(
                    joined=record.joined is not None,
                    silence=0 if record.open_calls else now - record.heard,
                    worked=0 if record.joined is None else max(0, record.heard - record.joined),
                )
                for worker, record in self._records.items()
            }
            return Vitals(pulses, self._longest_start, self._longest_step, has_pushes)
