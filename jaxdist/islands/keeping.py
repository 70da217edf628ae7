"""The checkpoints of an open run's server."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxdist.base.trees import Json, Tree
from jaxdist.checkpoint.series import Series
from jaxdist.islands import terms
from jaxdist.islands.center import Center
from jaxdist.islands.courier import Courier
from jaxdist.islands.terms import Terms

_PREFIX = "jaxdist_islands"
_LEAST_SECONDS, _REST = 1.0, 10  # between saves; and in units of the last save's time


class Snapshot(NamedTuple):
    held: Tree
    facts: Json

    @classmethod
    def of(cls, centers: Sequence[Center], facts: Json) -> "Snapshot":
        own = {"versions": [c.version for c in centers], "norms": [list(c.norms) for c in centers]}
        return cls([center.held for center in centers], facts | own)


class Keeper:
    """Saves beside the rounds, and keeps the latest two. Without a folder it does nothing.

    Attributes:
        trouble: Why the latest save failed, if it did.
    """

    def __init__(self, folder: str | None, name: str) -> None:
        self._name = name
        self._series = None if folder is None else Series(folder, _PREFIX)
        self._saving, self._courier, self._rests_until = threading.Lock(), Courier(), 0.0
        self.trouble: str | None = None

    def has_run(self) -> bool:
        return bool(self._series and self._series.numbers())

    def load(self, centers: Sequence[Center], own: Terms) -> Json:
        assert self._series is not None
        stored = self._series.open(self._series.numbers()[-1])
        if stored.facts["name"] != self._name:
            raise ValueError(
                f"{self._series.folder} holds the run {stored.facts['name']!r}, and this is "
                f"{self._name!r}. Use that name to carry it on, or another checkpoint_dir."
            )
        # A run may be taken up with other rates, or another JAX.
        saved = stored.facts["terms"] | {name: own[name] for name in terms.TRACED}
        terms.check_same(own, saved, f"the run in {self._series.folder}")
        held, facts = stored.read("centers", [center.like for center in centers]), stored.facts
        for center, *rest in zip(centers, held, facts["versions"], facts["norms"], strict=True):
            center.held, center.version, norms = rest
            center.norms.extend(norms)
        return facts

    def save(self, snapshot: Callable[[], Snapshot]) -> None:
        if self._series is None:
            return
        with self._saving:
            start, (held, facts) = time.monotonic(), snapshot()
            try:
                self._series.create()
                number = max(self._series.numbers(), default=0) + 1
                self._series.write(number, {"centers": held}, facts | {"name": self._name}, keep=2)
            finally:
                now = time.monotonic()
                self._rests_until = now + max(_LEAST_SECONDS, _REST * (now - start))
            self.trouble = None

    def save_soon(self, snapshot: Callable[[], Snapshot]) -> None:
        def save() -> None:
            try:
                self.save(snapshot)
            except Exception as error:  # training is worth more than its checkpoint
                self.trouble = f"The run goes on, but its server cannot save it: {error}"

        if self._series is not None and time.monotonic() > self._rests_until:
            self._rests_until = float("inf")
            self._courier.submit(save)
