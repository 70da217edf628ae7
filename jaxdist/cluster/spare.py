"""A process that has loaded JAX and the job already, to take the place of a lost worker."""

import time
from collections.abc import Callable
from types import ModuleType

from jaxdist.base.trees import Json
from jaxdist.cluster.actors import Handle

WORTH_SECONDS = 60  # a run with less to go is not worth another process
_SAMPLE_SECONDS = 1


class Spare:
    """Holds none of Ray's resources until it is taken.

    Ray cannot give a running actor a device or move it to another node, so there is a spare only
    on a single node without accelerators, for workers that ask for nothing but CPUs.
    """

    def __init__(self, ray: ModuleType, options: Json, start: Callable[[], Handle]) -> None:
        self._ray, self._start, self._cpus = ray, start, options["num_cpus"]
        total = ray.cluster_resources()
        self._fits = sum(node["Alive"] for node in ray.nodes()) == 1 and not any(
            (options["memory"], options["resources"], total.get("GPU"), total.get("TPU"))
        )
        self._since: tuple[float, int] | None = None
        self.actor: Handle = None

    def restock(self, steps_left: int) -> None:
        """Starts a spare if there is none and the run, at its pace so far, will last."""
        if self.actor or not self._fits:
            return
        if self._since is None or steps_left > self._since[1]:  # it went back to a checkpoint
            self._since = time.monotonic(), steps_left
        seconds, taken = time.monotonic() - self._since[0], self._since[1] - steps_left
        if taken and seconds > _SAMPLE_SECONDS and seconds * steps_left / taken > WORTH_SECONDS:
            self.actor = self._start()

    def take(self) -> tuple[Handle, Handle]:
        """The actor, and a placement group that keeps the lost worker's CPUs booked for it."""
        actor, self.actor = self.actor, None
        return actor, self._ray.util.placement_group([{"CPU": self._cpus}]) if self._cpus else None
