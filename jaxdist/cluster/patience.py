"""How long a worker may be silent before it counts as hung."""

import collections

from jaxdist.cluster.pulses import Vitals

GROWTH = 4
_LEAST_SECONDS = 120
_FIRST_PUSH_SECONDS = 1200  # until then, nothing tells how long compiling takes
_MARGIN, _MARGIN_WITH_TIMEOUT = 10, 3


class Patience:
    """At least `timeout`, and a multiple of the longest that a worker has needed.

    Only waiting tells a slow worker from a hung one, so each replacement in a row gets longer.
    """

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._start = self._step = 0.0  # kept here, since a server's records die with it
        self._strikes: collections.Counter[int] = collections.Counter()

    def saw_start(self, seconds: float) -> None:
        self._start = max(self._start, seconds)

    def has_run_out(self, worker: int, vitals: Vitals) -> bool:
        """If so, the worker's replacement gets longer."""
        self.saw_start(vitals.longest_start)
        self._step = max(self._step, vitals.longest_step)
        pulse = vitals.pulses[worker]
        # A step or two prove nothing: the slow place may come early in each incarnation.
        if pulse.worked > self._limit(worker, vitals):
            del self._strikes[worker]
        if pulse.silence <= self._limit(worker, vitals):
            return False
        self._strikes[worker] += 1
        return True

    def _limit(self, worker: int, vitals: Vitals) -> float:
        joined = vitals.pulses[worker].joined
        longest = self._step if joined else self._start
        if self._timeout is None:
            least = _FIRST_PUSH_SECONDS if joined and not vitals.has_pushes else _LEAST_SECONDS
            limit = max(least, _MARGIN * longest)
        else:
            limit = max(self._timeout, _MARGIN_WITH_TIMEOUT * longest)
        return limit * GROWTH ** self._strikes[worker]
