"""Where a fixed number of islands hand each other their messages, on threads or on Ray."""

import dataclasses
import threading
import uuid
from collections.abc import Sequence

import numpy as np

from jaxdist.base.trees import Json, Tree
from jaxdist.islands.courier import Courier, attempt


@dataclasses.dataclass
class _Party:
    seats: list[str] = dataclasses.field(default_factory=list)
    table: dict[int, Tree] = dataclasses.field(default_factory=dict)
    gone: list[int] = dataclasses.field(default_factory=list)


class Meetings:
    """Once an island has left, the next to enter starts a new run."""

    def __init__(self, size: int) -> None:
        self._size, self._changed = size, threading.Condition()
        self._newest = _Party()
        self._seats: dict[str, tuple[_Party, int]] = {}

    def enter(self, token: str) -> int:
        with self._changed:
            if self._newest.gone:
                self._newest = _Party()
            party = self._newest
            if len(party.seats) == self._size:
                raise ValueError(
                    f"This link's run is in lockstep, and has its {self._size} island(s) already. "
                    "Pass the number of islands as wait_for. If the others are dead, use a new "
                    "link, or close this one."
                )
            self._seats[token] = party, len(party.seats)
            party.seats.append(token)
            return len(party.seats) - 1

    def share(self, token: str, item: Tree) -> list[Tree]:
        """Returns everyone's item, but for the caller's own, which need not travel back."""
        with self._changed:
            if token not in self._seats:
                raise ConnectionError("This island has left its run.")
            party, rank = self._seats[token]
            table = party.table
            table[rank] = item
            if len(table) == self._size:
                party.table = {}
                self._changed.notify_all()
            self._changed.wait_for(lambda: len(table) == self._size or party.gone)
            if len(table) < self._size:
                raise left_early(party.gone[0])
            return [None if other == rank else table[other] for other in range(self._size)]

    def awaited(self, token: str) -> list[int]:
        with self._changed:
            party, _ = self._seats.get(token, (self._newest, 0))
            return [rank for rank in range(self._size) if rank not in party.table]

    def leave(self, token: str) -> None:
        with self._changed:
            if token in self._seats:
                party, rank = self._seats.pop(token)
                party.gone.append(rank)
                self._changed.notify_all()

    def end(self) -> None:
        for token in list(self._seats):
            self.leave(token)


class Seat:
    """A `Channel` to `Meetings`, or to a stand-in for it."""

    def __init__(self, meetings: Meetings) -> None:
        self._meetings, self._token = meetings, uuid.uuid4().hex
        self.courier, self.rank = Courier(), 0

    def enter(self) -> None:
        self.rank = self._meetings.enter(self._token)

    def tell(self, note: Json) -> list[Json]:
        notes = self._meetings.share(self._token, note)
        notes[self.rank] = note
        return notes

    def gather(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.stack(column) for column in zip(*self.tell(arrays), strict=True)]

    def prepare(self, arrays: Sequence[np.ndarray]) -> None:
        pass

    def broadcast(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.tell(None if self.rank else arrays)[0]

    def awaited(self) -> list[int]:
        return attempt(lambda: self._meetings.awaited(self._token)) or []

    def leave(self) -> None:
        attempt(lambda: self._meetings.leave(self._token))


def left_early(rank: int) -> ConnectionError:
    return ConnectionError(
        f"Island {rank} has left the run, and in lockstep the others cannot go on without it. Its "
        "own output says why. Start all again from their checkpoints."
    )
