"""Who is in an open run, and how long each is waited for."""

import collections
import dataclasses

from jaxdist.base.trees import Tree

MISSES = 3  # of one fragment's rounds in a row, after which an island is no longer a member
FIRST_SECONDS = 10.0  # stands in for a time that has not been measured yet
_LEAST_SECONDS = 0.1
_REMEMBERED = 8


@dataclasses.dataclass
class Slot:
    """One member's dealings in one fragment."""

    excused_until: int  # the position that had been called when it joined
    sequence: int = 0
    misses: int = 0
    missed_at: float | None = None  # the time of the first call that it has not answered
    was_clipped: bool = False
    was_dropped: bool = False
    contribution: Tree = None
    warning: str | None = None

    def catch_up(self, length: int) -> None:
        """It is sent as much as `length` answers, and may miss rounds while that crosses."""
        self.misses = min(self.misses, 1 - max(1, length))

    @property
    def is_downloading(self) -> bool:
        return self.misses < 0 and self.missed_at is not None


class Member:
    """One stay of an island in the run.

    Attributes:
        delays: The seconds from a call to its answer, of late. They outlast a stay.
        seen: When its listener last asked for news, if it has one.
    """

    def __init__(
        self,
        index: int,
        owner: str,
        weight: float,
        called: tuple[int, ...],
        delays: tuple[float, ...],
    ) -> None:
        self.index, self.owner, self.weight = index, owner, weight
        self.slots = [Slot(position) for position in called]
        self.delays = collections.deque(delays, _REMEMBERED)
        self.is_founder = False
        self.seen: float | None = None

    def allowance(self) -> float:
        """Founders compile their steps together, but a run does not stop for a newcomer's."""
        if self.is_founder and not self.delays:
            return FIRST_SECONDS
        return 2 * max(self.delays, default=0) + _LEAST_SECONDS

    def answered(self, delay: float) -> None:
        """One long pause only stretches the allowance, and steady slowness is soon allowed for."""
        self.delays.append(min(delay, self.allowance()))
