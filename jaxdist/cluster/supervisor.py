"""Starting actors on Ray, and replacing those that die."""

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

MAX_FAILURES = 3  # in a row, without a step in between
_START_SECONDS = 300
# Ray hides no accelerator from an actor that asks for none, and JAX would take the first.
_ON_CPU = {"env_vars": {"JAX_PLATFORMS": "cpu"}}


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
    task: Handle = None
    steps_at_start: int = -1
    failures: int = 0


class Supervisor:
    """One run's actors. The driver owns them all, and leaving the block kills them.

    Attributes:
        server: The current server actor.
        figures: What each worker that has ended returned.
    """

    def __init__(self, plan: Plan, resources: Mapping[str, float] | None) -> None:
        self._ray = running_ray()
        self._options = _actor_options(self._ray, resources, plan.workers)
        job = dataclasses.replace(plan.job, params=to_host(plan.job.params))
        self._arguments = self._ray.put(dataclasses.replace(plan, job=job)), settings.current()
        self._size, self._run = plan.workers, uuid.uuid4().hex[:8]
        self._numbers = itertools.count(1)
        self._members: dict[int, _Member] = {}
        self.server: Handle = None
        self.figures: list[Metrics] = []
        self.restarts = 0

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *exception: object) -> None:
        for actor in filter(None, (self.server, *(m.actor for m in self._members.values()))):
            self._ray.kill(actor)

    def call(self, method: str, *args: Tree) -> Tree:
        """Calls the server. Raises `ServerLost` if it has died."""
        try:
            return self._ray.get(getattr(self.server, method).remote(*args))
        except lost_errors() as error:
            raise ServerLost from error

    def new_server(self) -> None:
        """Also starts the workers' processes, so that all load JAX at the same time."""
        if self.server:
            self._ray.kill(self.server)
        # Threads for the workers, for calls of dead ones that still wait, and for the driver.
        options = {"num_cpus": 0, "max_concurrency": 8 * self._size + 4, "runtime_env": _ON_CPU}
        self.server = self._start(ServerActor, "server", options)
        for worker in set(range(self._size)) - set(self._members):
            self._members[worker] = _Member(self._new_worker(worker))

    def run_workers(self) -> None:
        self.figures, self._started = [], time.monotonic()
        for worker in self._members:
            self._run_worker(worker)

    def is_running(self) -> bool:
        return any(member.task for member in self._members.values())

    def supervise(self, starting: list[int], steps_left: int) -> None:
        """Collects the workers that have ended, replaces the dead, and raises a worker's error."""
        ray = self._ray
        for worker, member in self._members.items():
            if not member.task:
                continue
            if ray.wait([member.task], timeout=0)[0]:
                self._collect(worker, member)
            elif worker in starting and not steps_left:
                member.task = None
        if len(starting) == self._size and time.monotonic() > self._started + _START_SECONDS:
            raise TimeoutError(
                f"Ray started no worker in {_START_SECONDS} s. Free some of its resources, or "
                "ask for less in worker_resources."
            )

    def _collect(self, worker: int, member: _Member) -> None:
        ray = self._ray
        try:
            figures = ray.get(member.task)
        except ray.exceptions.RayTaskError as error:
            error.add_note(f"Raised on worker {worker}.")
            raise
        except lost_errors() as error:
            ray.kill(member.actor)
            member.actor, before = self._new_worker(worker), member.steps_at_start
            self.restarts += 1
            self._run_worker(worker)
            member.failures = 1 if member.steps_at_start > before else member.failures + 1
            if member.failures >= MAX_FAILURES:
                raise RuntimeError(
                    f"Worker {worker} died {MAX_FAILURES} times in a row after its step "
                    f"{member.steps_at_start}, so it is not replaced again. Ray says: {error}"
                ) from error
            return
        if figures is None:
            raise ServerLost
        member.task = None
        self.figures.append(figures)

    def _run_worker(self, worker: int) -> None:
        member, incarnation = self._members[worker], next(self._numbers)
        member.steps_at_start = self.call("replace", worker, incarnation)
        member.task = member.actor.run.remote(self.server, incarnation)

    def _new_worker(self, worker: int) -> Handle:
        return self._start(WorkerActor, f"worker-{worker}", self._options, worker)

    def _start(self, kind: type, role: str, options: Json, *args: int) -> Handle:
        name = f"jaxdist-{self._run}-{role}-{next(self._numbers)}"
        # Ray must not retry: a restarted actor has lost its state, and a retried push runs twice.
        remote = self._ray.remote(kind).options(
            name=name, max_restarts=0, max_task_retries=0, **options
        )
        return remote.remote(*self._arguments, *args)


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
