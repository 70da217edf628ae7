"""What an island and the server of an open run say to each other."""

from typing import NamedTuple

import numpy as np

from jaxdist.base.settings import Settings
from jaxdist.islands.center import Update
from jaxdist.islands.terms import Plan, Terms


class Absent(Exception):
    """The server does not know this island, or no longer does."""


class News(NamedTuple):
    """`called` has the position of each fragment's latest call."""

    serial: int = 0
    called: tuple[int, ...] = ()
    members: frozenset[str] = frozenset()
    ended: bool = False


class Entry(NamedTuple):
    """An island's request to join. `digest` is of the center that it has, at `step`."""

    token: str
    plan: Plan
    terms: Terms
    settings: Settings
    weight: float
    digest: str
    step: int = 0
    island: int | None = None
    returns: bool = False  # whether this very island was a member before
    owner: str = ""  # the same in all of its stays


class Welcome(NamedTuple):
    island: int
    news: News
    centers: list[Update]
    was_empty: bool
    terms: Terms


class Push(NamedTuple):
    token: str
    fragment: int
    sequence: int
    position: int
    arrays: list[np.ndarray]
    mark: int | None = None


class Answer(NamedTuple):
    update: Update
    position: int
    commits: int
    was_clipped: bool
    was_dropped: bool
    contribution: list[np.ndarray] | None
    outer_norm: float
    warning: str | None
