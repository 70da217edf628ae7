"""What the links with a server share, and the one whose server is in this process."""

from jaxdist.base import arguments
from jaxdist.islands.link import Channel, Line, Link
from jaxdist.islands.meeting import Meetings, Seat
from jaxdist.islands.protocol import News
from jaxdist.islands.server import Server


class Served(Link):
    def __init__(self, wait_for: int, lockstep: bool, grace: float | None) -> None:
        self.wait_for = arguments.whole_number("wait_for", wait_for)
        self.lockstep = arguments.instance("lockstep", lockstep, bool)
        self.grace = (
            None if grace is None else arguments.number_between("grace", grace, 0, closed="[")
        )
        if lockstep and grace is not None:
            raise ValueError(
                f"In lockstep a round waits for every island, so grace={grace} would do nothing. "
                "Leave it out, and bound the wait with the Island's timeout."
            )


class Threads(Served):
    """Links islands on threads of this process. Hand the one object to each of them.

    Args:
        wait_for: How many islands `join` waits for at the run's start.
        lockstep: Whether exactly those islands take whole periods, with a result that does not
            depend on timing. Otherwise islands come and go, and the fastest calls each round.
        grace: Seconds from a call until its round closes without those that have not answered.
            By default it follows how long they have been taking.

    Examples:
        >>> import concurrent.futures, jax.numpy as jnp, jaxdist
        >>> link = jaxdist.links.Threads(wait_for=2, lockstep=True)
        >>> def train(pace):
        ...     with jaxdist.Island(jaxdist.local_sgd(sync_every=4), link) as island:
        ...         params = island.join(jnp.zeros(()))
        ...         for _ in range(8):
        ...             params = island.sync(params + pace)
        ...         return float(island.finish(params))
        >>> with concurrent.futures.ThreadPoolExecutor() as pool:
        ...     list(pool.map(train, [1.0, 3.0]))
        [16.0, 16.0]
    """

    def __init__(
        self, *, wait_for: int = 1, lockstep: bool = False, grace: float | None = None
    ) -> None:
        super().__init__(wait_for, lockstep, grace)
        self._meetings, self._server = Meetings(self.wait_for), Server(self.wait_for, self.grace)

    def channel(self) -> Channel:
        return Seat(self._meetings)

    def line(self) -> Line:
        return _Direct(self._server)


class _Direct:
    def __init__(self, server: Server) -> None:
        self.server, self.call = server, server.call

    @property
    def news(self) -> News:
        return self.server.news

    def connect(self) -> None:
        pass

    def listen(self, token: str, news: News) -> None:
        pass

    def hang_up(self) -> None:
        pass
