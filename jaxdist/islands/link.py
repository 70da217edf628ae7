"""What an island needs of a link."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import jax
import numpy as np

from jaxdist.base import trees
from jaxdist.base.trees import Json, Tree
from jaxdist.islands.courier import Courier
from jaxdist.islands.sites import Site

if TYPE_CHECKING:
    from jaxdist.islands.protocol import News
    from jaxdist.islands.server import Server


class Channel(Protocol):
    """One island's end of a lockstep link. All islands make the same calls in the same order.

    The calls that communicate block, and are made on `courier`. Results are in order of `rank`.
    """

    courier: Courier
    rank: int

    def enter(self) -> None: ...

    def tell(self, note: Json) -> list[Json]: ...

    def gather(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Each array, stacked over the islands."""

    def prepare(self, arrays: Sequence[np.ndarray]) -> None:
        """Gets ready to gather such arrays, without communicating."""

    def broadcast(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The arrays of rank 0."""

    def awaited(self) -> list[int]:
        """The ranks that a call may be waiting for."""

    def leave(self) -> None:
        """Makes the others' next call fail, and waits for no one."""


class Line(Protocol):
    """One island's end of an open link.

    Attributes:
        server: Its methods block, and raise `Absent` if it no longer knows this island.
        news: The server's latest, to be read without waiting.
    """

    @property
    def server(self) -> "Server": ...

    @property
    def news(self) -> "News": ...

    def connect(self) -> None:
        """Finds the server, also after it was lost. Raises `Absent` while it is out of reach."""

    def listen(self, token: str, news: "News") -> None:
        """Keeps `news` fresh, from this one on, for as long as `token` is a member."""

    def call(self, token: str, fragment: int, position: int) -> None:
        """`Server.call`, without waiting."""

    def hang_up(self) -> None: ...


class Link:
    """The way from one island to the others."""

    lockstep: bool

    def channel(self) -> Channel:
        raise NotImplementedError

    def line(self) -> Line:
        raise NotImplementedError

    def check(self, params: Tree, site: Site) -> None:
        for path, leaf in trees.by_path(params).items():
            if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
                raise ValueError(
                    f"Leaf {trees.spell(path)} lies on several processes, but on "
                    f"{type(self).__name__} an island is one. Use links.Processes(islands=...)."
                )
