"""The link whose server is an actor on the user's Ray."""

import os
import time
from typing import cast

from jaxdist.base import arguments
from jaxdist.checkpoint import stored
from jaxdist.cluster.named import Named
from jaxdist.cluster.supervisor import running_ray
from jaxdist.islands.courier import Courier, attempt
from jaxdist.islands.link import Channel, Line
from jaxdist.islands.meeting import Meetings, Seat
from jaxdist.islands.protocol import Absent, News
from jaxdist.islands.served import Served
from jaxdist.islands.server import Server

_RETRY_SECONDS, _RETRIES = 0.2, 25
_ENDING_SECONDS, _HEARING_SECONDS = 600, 0.5


class Ray(Served):
    """Links programs that were started apart, on the Ray that each has joined with `ray.init`.

    They meet at a server, a detached actor on the head node, which no program owns.

    Args:
        name: Of the run, in Ray's namespace `jaxdist`.
        wait_for: As for `Threads`.
        lockstep: As for `Threads`.
        grace: As for `Threads`.
        checkpoint_dir: A folder on the head node, or a URL, for the server's checkpoints. With it,
            a server that dies comes back, and a later run of this name carries on from there.

    Examples:
        >>> link = jaxdist.links.Ray("my-run", checkpoint_dir="/data/my-run")  # doctest: +SKIP
        >>> with jaxdist.Island(jaxdist.diloco(sync_every=30), link) as island:  # doctest: +SKIP
        ...     params = island.join(params)
        ...     while island.step < 1000:
        ...         params = island.sync(step(params))
        ...     params = island.finish(params)
    """

    def __init__(
        self,
        name: str,
        *,
        wait_for: int = 1,
        lockstep: bool = False,
        grace: float | None = None,
        checkpoint_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(wait_for, lockstep, grace)
        if not arguments.instance("name", name, str):
            raise ValueError("name is empty. Give the run a name that its programs meet by.")
        self.name, self.checkpoint_dir = name, None
        if checkpoint_dir is not None:
            if lockstep:
                raise ValueError(
                    "In lockstep the server only passes messages on, and has nothing to put in "
                    "checkpoint_dir. Leave it out, and save each island's state()."
                )
            stored.orbax()
            folder = os.fspath(checkpoint_dir)
            self.checkpoint_dir = folder if "://" in folder else os.path.abspath(folder)
        running_ray()

    def close(self) -> None:
        """Ends the run, for every island, and frees its name. Its checkpoints stay."""
        if server := Named.find(self.name, Absent):
            warning = "The server may not have saved the run's end" if self.checkpoint_dir else ""
            attempt(server.end, _ENDING_SECONDS, warning)
            time.sleep(_HEARING_SECONDS)  # or members would take it for a death, and start another
            server.kill()
            for _ in range(_RETRIES):
                if Named.find(self.name, Absent) is None:
                    break
                time.sleep(_RETRY_SECONDS)

    def channel(self) -> Channel:
        return _RemoteSeat(self)

    def line(self) -> Line:
        return _RemoteLine(self)

    def server(self) -> Named:
        """Finds the run's server, or starts it."""
        given = (self.wait_for, self.grace, self.checkpoint_dir, self.name)[
            : 1 if self.lockstep else 4
        ]
        kind = Meetings if self.lockstep else Server
        for retries_left in reversed(range(_RETRIES)):
            server = Named.make(self.name, kind, given, self.lost if self.lockstep else Absent)
            try:
                its_kind, its = server.made_by()
                break
            except (Absent, ConnectionError) as error:  # Ray may list a dead one for a moment
                if not retries_left:
                    raise ConnectionError(
                        f"Ray cannot start the server of {self.name!r}."
                    ) from error
                time.sleep(_RETRY_SECONDS)
        theirs = {"lockstep": its_kind is Meetings} | dict(
            zip(("wait_for", "grace", "checkpoint_dir"), its, strict=False)
        )
        for option, value in theirs.items():
            if getattr(self, option) != value and (self.lockstep or option != "wait_for"):
                raise ValueError(
                    f"The run {self.name!r} has {option}={value!r}, but this link has "
                    f"{getattr(self, option)!r}. Pass the same, use another name, or close the run."
                )
        return server

    def lost(self) -> ConnectionError:
        remedy = (
            "Start all islands again from their checkpoints."
            if self.lockstep
            else "It had no checkpoint_dir to come back from. Start a new run from center()."
        )
        return ConnectionError(f"The server of the run {self.name!r} has died. {remedy}")


class _RemoteSeat(Seat):
    def __init__(self, link: Ray) -> None:
        super().__init__(Meetings(link.wait_for))
        self._link = link

    def enter(self) -> None:
        self._meetings = cast(Meetings, self._link.server())
        super().enter()


class _RemoteLine:
    def __init__(self, link: Ray) -> None:
        self._link, self._listener = link, Courier()
        self._named: Named | None = None
        self._token, self.news = "", News()

    @property
    def server(self) -> Server:
        return cast(Server, self._named)

    def connect(self) -> None:
        if self._named is not None:
            try:
                self._named.made_by()
                return
            except Absent as error:
                if isinstance(error.__cause__, running_ray().exceptions.ActorUnavailableError):
                    time.sleep(_RETRY_SECONDS)  # out of reach, which is not dead
                    raise
                if self._link.checkpoint_dir is None:
                    raise self._link.lost() from error.__cause__
        self._named = self._link.server()

    def listen(self, token: str, news: News) -> None:
        self._token, self.news, server = token, news, self.server

        def listen(news: News = news) -> None:
            while token == self._token and token in news.members:
                try:
                    heard = server.listen(token, news.serial)
                except Exception:  # joining again will show what is wrong
                    heard = news._replace(serial=news.serial + 1, members=frozenset())
                if token == self._token and heard.serial > news.serial:
                    self.news = news = heard

        self._listener = Courier()
        self._listener.submit(listen)

    def call(self, token: str, fragment: int, position: int) -> None:
        if self._named is not None:
            self._named.send("call", token, fragment, position)

    def hang_up(self) -> None:
        self._token = ""
        self._listener.join()
