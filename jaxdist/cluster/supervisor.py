"""Starting actors on Ray, and replacing those that die or hang."""

import dataclasses
import itertools
import time
import uuid
from collections.abc import Mapping
from types import ModuleType

from jaxdist.asynchronous.plan import Plan
from jaxdist.asynchronous.roster import Metrics
from jaxdist.base import settings
from jaxdist.base.trees import Json, Tree
from jaxdist.cluster.actors import Handle, ServerActor, WorkerActor, lost_errors, to_host
from jaxdist.cluster.patience import Patience
from jaxdist.cluster.pulses import Vitals
from jaxdist.cluster.spare import Spare

MAX_FAILURES = 3  # in a row, without a step in between
_START_SECONDS = 300
# Ray hides no accelerator from an actor that asks for none, and JAX would take the first.
ON_CPU = {"env_vars": {"JAX_PLATFORMS": "cpu"}}


def running_ray() -> ModuleType:
    try:
        import ray
    except ImportError:
        raise ImportError(
            "engine='ray' needs Ray, jaxdist's extra 'ray': pip install ray"
        ) from None
    if not ray.is_initialized():
        raise RuntimeError(
            "engine='ray' attaches to a running Ray, and never starts one. Call ray.init() first, "
            "or ray.init(address='auto') on a cluster."
        )
    return ray


@dataclasses.dataclass
class _Member:
    actor: Handle
    ping: Handle
    was_spare: bool = False
    booking: Handle = None  # the placement group of one that was the spare
    task: Handle = None
    steps_at_start: int = -1
    failures: int = 0


class Supervisor:
    """One run's actors. The driver owns them all, and leaving the block kills them.

    Attributes:
        server: The current server actor.
        ended: The figures and the own optimizer state of each worker that has ended.
    """

    def __init__(
        self, plan: Plan, resources: Mapping[str, float] | None, timeout: float | None = None
    ) -> None:
        self._ray = running_ray()
        self._options = _actor_options(self._ray, resources, plan.workers)
        arrays = ("params", "frozen", "model_state")
        job = dataclasses.replace(plan.job, **{x: to_host(getattr(plan.job, x)) for x in arrays})
        self._plan = self._ray.put(dataclasses.replace(plan, job=job))
        self._settings = settings.current()
        self._patience = Patience(timeout)
        self._spare = Spare(self._ray, self._options, self._new_spare)
        self._size, self._run = plan.workers, uuid.uuid4().hex[:8]
        self._numbers = itertools.count(1)
        self._members: dict[int, _Member] = {}
        self.server: Handle = None
        self.ended: list[tuple[Metrics, Tree]] = []
        self.restarts = 0

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        for actor in filter(None, (self.server, self._spare.actor)):
            self._ray.kill(actor)
        for member in self._members.values():
            self._end(member)

    def call(self, method: str, *args: Tree) -> Tree:
        """Calls the server. Raises `ServerLost` if it has died."""
        try:
            return self._ray.get(getattr(self.server, method).remote(*args))
        except lost_errors() as error:
            raise ServerLost from error

    def new_server(self, *start: Tree) -> None:
        """Also starts the workers' processes, so that all load JAX at the same time."""
        if self.server:
            self._ray.kill(self.server)
        # Threads for the workers, for calls of dead ones that still wait, and for the driver.
        options = {"num_cpus": 0, "max_concurrency": 8 * self._size + 4, "runtime_env": ON_CPU}
        began = time.monotonic()
        self.server = self._start(ServerActor, "server", options, self._plan)
        for worker in set(range(self._size)) - set(self._members):
            self._members[worker] = self._new_member(worker)
        self.call("start", *start)
        self._patience.saw_start(time.monotonic() - began)  # a worker has the same to load

    def run_workers(self, model_states: list[Tree]) -> None:
        """The caller keeps `model_states` up to date, for the workers that replace others."""
        self.ended, self._last_up, self._model_states = [], time.monotonic(), model_states
        for worker in self._members:
            self._run_worker(worker)

    def is_running(self) -> bool:
        return any(member.task for member in self._members.values())

    def supervise(self, vitals: Vitals, steps_left: int) -> None:
        """Collects workers that have ended, replaces the dead and hung, and raises their errors."""
        running = {worker: member for worker, member in self._members.items() if member.task}
        if any(vitals.pulses[w].joined or self._is_ready(m.ping) for w, m in running.items()):
            self._last_up = time.monotonic()
        elif time.monotonic() > self._last_up + _START_SECONDS:
            raise TimeoutError(
                f"Ray started no worker in {_START_SECONDS} s. Free some of its resources, or "
                "ask for less in worker_resources."
            )
        if all(pulse.joined for pulse in vitals.pulses.values()):
            self._spare.restock(steps_left)
        for worker, member in running.items():
            joined = vitals.pulses[worker].joined
            if self._is_ready(member.task):
                self._collect(worker, joined)
            elif not joined and not steps_left:
                self._retire(worker)
            elif self._patience.has_run_out(worker, vitals):
                if steps_left:
                    self._replace_hung(worker, vitals)
                else:
                    self._retire(worker)

    def _is_ready(self, answer: Handle) -> bool:
        return bool(self._ray.wait([answer], timeout=0)[0])

    def _collect(self, worker: int, joined: bool) -> None:
        member = self._members[worker]
        try:
            ending = self._ray.get(member.task)
        except self._ray.exceptions.RayTaskError as error:
            error.add_note(f"Raised on worker {worker}.")
            raise
        except lost_errors() as error:
            # The spare may have died long ago, through no fault of this worker's.
            if self._replace(worker, blame=joined or not member.was_spare):
                raise RuntimeError(f"{self._verdict(worker, 'died')} Ray says: {error}") from error
            return
        if ending is None:
            raise ServerLost
        member.task = None
        self.ended.append(ending)

    def _replace_hung(self, worker: int, vitals: Vitals) -> None:
        pulse = vitals.pulses[worker]
        member = self._members[worker]
        # One that is not up may only be waiting for resources, and the run can go on without it.
        if self._replace(worker, blame=pulse.joined or self._is_ready(member.ping)):
            doing = "its data or its step" if pulse.joined else "loading the loss and the data"
            raise RuntimeError(
                f"{self._verdict(worker, 'hung')} It was last silent for {pulse.silence:.0f} s. "
                f"If {doing} can take so long, pass a larger worker_timeout."
            )

    def _verdict(self, worker: int, fate: str) -> str:
        return (
            f"Worker {worker} {fate} {MAX_FAILURES} times in a row after its step "
            f"{self._members[worker].steps_at_start}, so it is not replaced again."
        )

    def _replace(self, worker: int, blame: bool) -> bool:
        """Returns whether the worker has now failed too often."""
        old = self._members[worker]
        self._end(old)
        self._members[worker] = new = self._new_member(worker)
        self.restarts += 1
        self._run_worker(worker)
        new.failures = blame + (0 if new.steps_at_start > old.steps_at_start else old.failures)
        return new.failures >= MAX_FAILURES

    def _retire(self, worker: int) -> None:
        self.call("retire", worker, next(self._numbers))
        self._members[worker].task = None

    def _end(self, member: _Member) -> None:
        self._ray.kill(member.actor)  # a process that does not obey gets SIGKILL from its raylet
        if member.booking:
            self._ray.util.remove_placement_group(member.booking)

    def _run_worker(self, worker: int) -> None:
        member, incarnation = self._members[worker], next(self._numbers)
        member.steps_at_start = self.call("replace", worker, incarnation)
        model_state = to_host(self._model_states[worker])
        member.task = member.actor.run.remote(self.server, worker, incarnation, model_state)

    def _new_member(self, worker: int) -> _Member:
        if self._spare.actor:
            actor, booking = self._spare.take()
            return _Member(actor, actor.ping.remote(), was_spare=True, booking=booking)
        actor = self._start(WorkerActor, f"worker-{worker}", self._options, [self._plan])
        return _Member(actor, actor.ping.remote())

    def _new_spare(self) -> Handle:
        actor = self._start(WorkerActor, "spare", {"num_cpus": 0}, [self._plan])
        actor.load.remote()
        return actor

    def _start(self, kind: type, role: str, options: Json, plan: Handle) -> Handle:
        name = f"jaxdist-{self._run}-{role}-{next(self._numbers)}"
        # Ray must not retry: a restarted actor has lost its state, and a retried push runs twice.
        remote = self._ray.remote(kind).options(
            name=name, max_restarts=0, max_task_retries=0, **options
        )
        return remote.remote(plan, self._settings)


class ServerLost(Exception):
    pass


def _actor_options(ray: ModuleType, resources: Mapping[str, float] | None, workers: int) -> Json:
    total = ray.cluster_resources()
    if resources is None:
        resources = {"CPU": min(1, int(100 * total.get("CPU", 0) / workers) / 100)}
    if not isinstance(resources, Mapping):
        raise TypeError(
            f"worker_resources must be a dict such as {{'GPU': 1}}, but got {resources!r}."
        )
    for name, amount in resources.items():
        if amount * workers > total.get(name, 0) + 1e-6:
            raise ValueError(
                f"{workers} workers with {amount} {name} each need more than the "
                f"{total.get(name, 0):g} that this Ray has. Ask for less, or add nodes first."
            )
    custom = dict(resources)
    named = {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
    }
    return {**named, "resources": custom, "scheduling_strategy": "SPREAD"}
