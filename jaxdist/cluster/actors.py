"""The server and the workers as plain classes, which Ray makes actors of."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np

from jaxdist.asynchronous.budget import Budget, Report, Steps
from jaxdist.asynchronous.plan import Plan
from jaxdist.asynchronous.roster import Metrics
from jaxdist.asynchronous.server import Push, Reply
from jaxdist.asynchronous.worker import Start, Worker
from jaxdist.base import devices, settings, trees
from jaxdist.base.settings import Settings
from jaxdist.base.trees import Json, Leaf, Tree
from jaxdist.cluster.pulses import Pulses, Vitals
from jaxdist.sparse.rows import is_deferred

Handle: TypeAlias = Any  # Ray's stand-in for an actor, a method or a result


class Caller(NamedTuple):
    """Who calls. A worker's `incarnation` grows with each start, `sequence` with each call."""

    worker: int
    incarnation: int
    sequence: int


class Dismissed(Exception):
    """A call came from a worker that has since been replaced, or came twice."""


def to_host(tree: Tree) -> Tree:
    """With NumPy arrays, which Ray moves without a pickle's copy."""

    def move(leaf: Leaf) -> Leaf:
        return np.asarray(leaf) if isinstance(leaf, jax.Array) and not trees.is_key(leaf) else leaf

    return jax.tree.map(move, tree, is_leaf=is_deferred)


def lost_errors() -> tuple[type[Exception], ...]:
    """What Ray raises when the actor that was called, or its answer, is gone."""
    from ray import exceptions

    return exceptions.RayActorError, exceptions.OutOfMemoryError, exceptions.ObjectLostError


class ServerActor:
    """A `Server` and a `Budget`. A push and the steps that it stands for are booked together."""

    def __init__(self, plan: Plan, chosen: Settings) -> None:
        for name, value in chosen.items():  # for all of the actor's threads
            jax.config.update(name, value)
        self._plan, self._lock = plan, threading.Lock()
        self._latest: dict[int, tuple[int, int]] = {}
        self._pulses = Pulses()
        self._has_pushes = False  # since this server started, whatever a checkpoint says

    def start(self, total: int, done: list[int], backlog: float, saved: Tree) -> None:
        self._server, self._budget = self._plan.server(), Budget(total, done, backlog)
        if saved:
            self._server.load_arrays(saved[0])
            self._server.load_books(saved[1])

    def replace(self, worker: int, incarnation: int) -> int:
        """Shuts out the worker's earlier incarnations, and returns the steps that they had done."""
        with self._lock:
            self._latest[worker] = (incarnation, 0)
            self._pulses.expect(worker, incarnation)
            self._budget.release(worker)
            return self._budget.done[worker]

    def retire(self, worker: int, incarnation: int) -> None:
        """Shuts out a worker that gets no replacement, so that nobody waits for it."""
        self.replace(worker, incarnation)
        with self._lock:
            self._server.leave(worker)

    def _admit(self, caller: Caller, steps: Steps) -> None:
        incarnation, sequence = self._latest[caller.worker]
        if caller.incarnation != incarnation or caller.sequence <= sequence:
            raise Dismissed(caller)
        self._latest[caller.worker] = (incarnation, caller.sequence)
        self._budget.report(caller.worker, steps)

    def _hearing(self, caller: Caller) -> contextlib.AbstractContextManager[None]:
        return self._pulses.call(caller.worker, caller.incarnation)

    @contextlib.contextmanager
    def _still_current(self, caller: Caller) -> Iterator[None]:
        """Takes the lock again within a call, whose worker may have been replaced meanwhile."""
        with self._lock:
            if self._latest[caller.worker][0] != caller.incarnation:
                raise Dismissed(caller)
            yield

    def join(self, caller: Caller) -> Start:
        with self._hearing(caller), self._lock:
            self._admit(caller, Steps())
            done = self._budget.done[caller.worker]
            return to_host(self._server.model()), self._server.version, done

    def claim(self, caller: Caller, steps: Steps, count: int) -> range:
        with self._hearing(caller):
            with self._lock:
                self._admit(caller, steps)
            self._server.wait(caller.worker)
            self._budget.wait_until_open()
            with self._still_current(caller):
                return self._budget.claim(caller.worker, count, wait=False)

    def pull(self, caller: Caller, *request: Tree) -> tuple[Tree, int]:
        with self._hearing(caller):
            with self._still_current(caller):  # the server remembers what each worker pulled
                pulled = self._server.pull(caller.worker, *request)
            return to_host(pulled)

    def claim_and_pull(self, caller: Caller, steps: Steps) -> tuple[range, Tree]:
        tickets = self.claim(caller, steps, 1)
        return tickets, self.pull(caller) if tickets else None

    def push(self, caller: Caller, steps: Steps, push: Push) -> Reply:
        with self._hearing(caller):
            with self._lock:
                self._admit(caller, steps)
                reply = self._server.push(push)
                self._has_pushes = True
            return to_host(reply)

    def leave(self, caller: Caller, steps: Steps) -> None:
        with self._hearing(caller), self._lock:
            self._admit(caller, steps)
            self._budget.release(caller.worker)
            self._server.leave(caller.worker)

    def stop(self) -> None:
        self._budget.stop()

    def poll(self, patience: float) -> tuple[list[Report], Vitals]:
        """The new losses, and when the workers were last heard."""
        reports = self._budget.drain(patience)
        return reports, self._pulses.vitals(self._has_pushes)

    def snapshot(self, final: bool) -> tuple[list[Report], Tree, Json]:
        with self._lock:
            if final:
                self._server.settle()
            return self._budget.drain(0), to_host(self._server.arrays()), self._server.books()

    def model(self) -> Tree:
        return to_host(self._server.model())

    def metrics(self) -> Metrics:
        return self._server.metrics()


class RemoteLink:
    """A worker's `Owner` and `Turns`. No call is ever sent twice, and losses ride with others."""

    def __init__(self, plan: Plan, server: Handle, worker: int, incarnation: int) -> None:
        import ray

        self._plan, self._server, self._get = plan, server, ray.get
        self._caller = Caller(worker, incarnation, 0)
        self._steps = Steps()
        self._tickets: Iterator[int] = iter(())
        self._pulled: Tree = None

    def _next_caller(self) -> Caller:
        self._caller = self._caller._replace(sequence=self._caller.sequence + 1)
        return self._caller

    def _call(self, method: Handle, *args: Tree) -> Tree:
        steps, self._steps = to_host(self._steps), Steps()
        return self._get(method.remote(self._next_caller(), steps, *args))

    def join(self) -> Start:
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

    def pull(self, worker: int, *request: Tree) -> tuple[Tree, int]:
        pulled, self._pulled = self._pulled, None
        return pulled or self._get(self._server.pull.remote(self._caller, *to_host(request)))

    def report(self, steps: Steps) -> None:
        self._steps = self._steps.then(steps)

    def push(self, push: Push) -> Reply:
        return self._call(self._server.push, to_host(push))

    def end_step(self) -> None:
        pass

    def leave(self) -> None:
        self._call(self._server.leave)


class WorkerActor:
    """Keeps its compiled functions from one run to the next, and nothing else."""

    def __init__(self, plan: list[Handle], chosen: Settings) -> None:
        """The plan is in a list to keep Ray from unpickling it, and so running user code, yet."""
        self._stored, self._settings = plan[0], chosen
        self._plan: Plan | None = None

    def ping(self) -> None:
        """Its answer tells a process that is up from one that waits for Ray's resources."""

    def load(self) -> None:
        self._loaded()

    def _loaded(self) -> Plan:
        import ray

        self._plan = self._plan or cast(Plan, ray.get(self._stored))
        return self._plan

    def run(
        self, server: Handle, worker_id: int, incarnation: int, model_state: Tree
    ) -> tuple[Metrics, Tree] | None:
        """Returns the worker's figures and own state, or None if the server was lost."""
        plan = self._loaded()
        link = RemoteLink(plan, server, worker_id, incarnation)
        try:
            with settings.applied(self._settings):
                worker = Worker(plan, link, worker_id, devices.device_for(0), link.join())
                worker.model_state = model_state
                worker.run(link)
                worker.finish()
                link.leave()
                return worker.figures(), to_host(worker.own())
        except lost_errors():
            return None
