"""The server and the workers as plain classes, which Ray makes actors of."""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxdist.host import intake
from jaxdist.host.ledger import Ledger, Losses
from jaxdist.host.plan import Plan
from jaxdist.host.server import Reply
from jaxdist.host.worker_loop import Worker
from jaxdist.sparse.rows import is_deferred
from jaxdist.trees import Tree


class Caller(NamedTuple):
    """Who calls. A worker's `incarnation` grows with each start, `sequence` with each call."""

    worker: int
    incarnation: int
    sequence: int


class Dismissed(Exception):
    """A call came from a worker that has since been replaced, or came twice."""


def to_host(tree: Tree) -> Tree:
    """With NumPy arrays, which Ray moves without a pickle's copy."""

    def move(leaf: Any) -> Any:
        plain = isinstance(leaf, jax.Array) and not jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )
        return np.asarray(leaf) if plain else leaf

    return jax.tree.map(move, tree, is_leaf=is_deferred)


class ServerActor:
    """A `Server` and a `Ledger`. A push and the steps that it stands for are booked together."""

    def __init__(self, plan: Plan, x64: bool) -> None:
        jax.config.update("jax_enable_x64", x64)
        self._plan, self._lock = plan, threading.Lock()
        self._latest: dict[int, tuple[int, int]] = {}

    def blank(self) -> Tree:
        self._hub = self._plan.server()
        return to_host(self._hub.arrays())

    def start(self, budget: int, done: list[int], backlog: float, saved: Any) -> None:
        if saved:
            self._hub.load_arrays(saved[0])
            self._hub.load_books(saved[1])
        self._ledger = Ledger(budget, done, backlog)

    def replace(self, worker: int, incarnation: int) -> int:
        """Shuts out the worker's earlier incarnations, and returns the steps that they had done."""
        with self._lock:
            self._latest[worker] = (incarnation, 0)
            self._ledger.release(worker)
            return self._ledger.done[worker]

    def _admit(self, caller: Caller, losses: list[float]) -> None:
        incarnation, sequence = self._latest[caller.worker]
        if caller.incarnation != incarnation or caller.sequence <= sequence:
            raise Dismissed(caller)
        self._latest[caller.worker] = (incarnation, caller.sequence)
        self._ledger.report(caller.worker, losses)

    def join(self, caller: Caller) -> tuple[Tree, int, int]:
        with self._lock:
            self._admit(caller, [])
            return to_host(self._hub.model()), self._ledger.done[caller.worker], self._hub.version

    def claim(self, caller: Caller, losses: list[float], count: int) -> range:
        with self._lock:
            self._admit(caller, losses)
        self._hub.wait(caller.worker)
        self._ledger.wait_until_open()
        with self._lock:  # it may have been replaced while it waited
            if self._latest[caller.worker][0] != caller.incarnation:
                raise Dismissed(caller)
            return self._ledger.claim(caller.worker, count, wait=False)

    def pull(self, worker: int, *request: Any) -> tuple[Tree, int]:
        return to_host(self._hub.pull(worker, *request))

    def claim_and_pull(self, caller: Caller, losses: list[float]) -> tuple[range, Any]:
        tickets = self.claim(caller, losses, 1)
        return tickets, self.pull(caller.worker) if tickets else None

    def push(self, caller: Caller, losses: list[float], *push: Any) -> Reply:
        with self._lock:
            self._admit(caller, losses)
            reply = self._hub.push(caller.worker, *push)
        return to_host(reply)

    def leave(self, caller: Caller, losses: list[float]) -> None:
        with self._lock:
            self._admit(caller, losses)
            self._ledger.release(caller.worker)
            self._hub.leave(caller.worker)

    def poll(self, patience: float) -> tuple[list[Losses], list[int]]:
        """The new losses, and the workers that are still starting up."""
        reports = self._ledger.drain(patience)
        with self._lock:
            return reports, [worker for worker, (_, calls) in self._latest.items() if not calls]

    def snapshot(self, final: bool) -> tuple[list[Losses], Tree, dict[str, Any]]:
        with self._lock:
            if final:
                self._hub.settle()
            return self._ledger.drain(0), to_host(self._hub.arrays()), self._hub.books()

    def model(self) -> Tree:
        return to_host(self._hub.model())

    def metrics(self) -> dict[str, Any]:
        return self._hub.metrics()


class RemoteLink:
    """`Link` to a `ServerActor`. No call is ever sent twice, and losses ride along with others."""

    def __init__(self, plan: Plan, server: Any, worker: int, incarnation: int, get: Any) -> None:
        self._plan, self._server, self._get = plan, server, get
        self._caller = Caller(worker, incarnation, 0)
        self._losses: list[float] = []
        self._tickets: Iterator[int] = iter(())
        self._pulled: Any = None

    def _next_caller(self) -> Caller:
        self._caller = self._caller._replace(sequence=self._caller.sequence + 1)
        return self._caller

    def _call(self, method: Any, *args: Any) -> Any:
        losses, self._losses = self._losses, []
        return self._get(method.remote(self._next_caller(), losses, *args))

    def join(self) -> tuple[Tree, int, int]:
        return self._get(self._server.join.remote(self._next_caller()))

    def claim(self) -> int | None:
        if (ticket := next(self._tickets, None)) is not None:
            return ticket
        # A period's steps come at once, and a dense model with its step: fewer round trips.
        if (period := self._plan.rule.sync_every) is None and not self._plan.pulls_rows:
            tickets, self._pulled = self._call(self._server.claim_and_pull)
        else:
            tickets = self._call(self._server.claim, period or 1)
        self._tickets = iter(tickets)
        return next(self._tickets, None)

    def pull(self, *request: Any) -> tuple[Tree, int]:
        pulled, self._pulled = self._pulled, None
        return pulled or self._get(self._server.pull.remote(self._caller.worker, *to_host(request)))

    def report(self, loss: float) -> None:
        self._losses.append(loss)

    def push(self, fragment: int, message: Tree, version: int, clock: int) -> Reply:
        return self._call(self._server.push, fragment, to_host(message), version, clock)

    def end_step(self) -> None:
        pass

    def leave(self) -> None:
        self._call(self._server.leave)


class WorkerActor:
    """Keeps its compiled functions from one run to the next, and nothing else."""

    def __init__(self, plan: Plan, x64: bool, worker: int) -> None:
        jax.config.update("jax_enable_x64", x64)
        self._plan, self._id = plan, worker

    def run(self, server: Any, incarnation: int) -> dict[str, Any] | None:
        """Returns the worker's figures, or None if the server was lost."""
        import ray

        link = RemoteLink(self._plan, server, self._id, incarnation, ray.get)
        try:
            params, steps, version = link.join()
            worker = Worker(self._plan, self._id, params, intake.device_for(0), steps, version)
            worker.run(link)
            worker.finish(link)
            link.leave()
        except ray.exceptions.RayActorError:
            return None
        return worker.figures()
