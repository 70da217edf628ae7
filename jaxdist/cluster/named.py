"""An object in an actor that programs find by its name, and that outlives them."""

import functools
from collections.abc import Callable

from jaxdist.base.trees import Tree
from jaxdist.cluster.actors import Handle, lost_errors
from jaxdist.cluster.supervisor import ON_CPU, running_ray

NAMESPACE = "jaxdist"
_ON_THE_HEAD = {"node:__internal_head__": 0.001}  # any other node may be taken away
_THREADS = 1024  # calls block; a thread is made only when one needs it


class _Host:
    def __init__(self, make: Callable[..., object], arguments: tuple[Tree, ...]) -> None:
        self._make, self._arguments = make, arguments
        self._object = make(*arguments)

    def made_by(self) -> tuple[Callable[..., object], tuple[Tree, ...]]:
        return self._make, self._arguments

    def call(self, method: str, *arguments: Tree) -> tuple[Tree, Exception | None]:
        try:
            return getattr(self._object, method)(*arguments), None
        except Exception as error:  # returned, since Ray would wrap it in an error of its own
            return None, error


class Named:
    """Stands in for that object. Calls block, are never retried, and raise `lost` if it is gone."""

    def __init__(self, actor: Handle, lost: Callable[[], Exception]) -> None:
        self._ray, self._actor, self._lost = running_ray(), actor, lost

    @classmethod
    def make(
        cls, name: str, make: Callable[..., object], arguments: Tree, lost: Callable[[], Exception]
    ) -> "Named":
        """The one called `name`, which is `make(*arguments)` if there is none yet."""
        options = {"name": name, "namespace": NAMESPACE, "lifetime": "detached", "num_cpus": 0}
        remote = (
            running_ray()
            .remote(_Host)
            .options(
                **options,
                get_if_exists=True,
                max_restarts=0,
                max_task_retries=0,
                max_concurrency=_THREADS,
                resources=_ON_THE_HEAD,
                runtime_env=ON_CPU,
            )
        )
        return cls(remote.remote(make, arguments), lost)

    @classmethod
    def find(cls, name: str, lost: Callable[[], Exception]) -> "Named | None":
        ray = running_ray()
        try:
            return cls(ray.get_actor(name, NAMESPACE), lost)
        except ValueError:
            return None

    def __getattr__(self, method: str) -> Callable[..., Tree]:
        return functools.partial(self._call, method)

    def made_by(self) -> tuple[Callable[..., object], tuple[Tree, ...]]:
        return self._get(self._actor.made_by.remote())

    def send(self, method: str, *arguments: Tree) -> None:
        """Calls without waiting."""
        self._actor.call.remote(method, *arguments)

    def kill(self) -> None:
        self._ray.kill(self._actor)

    def _call(self, method: str, *arguments: Tree) -> Tree:
        result, error = self._get(self._actor.call.remote(method, *arguments))
        if error is not None:
            raise error
        return result

    def _get(self, result: Handle) -> Tree:
        try:
            return self._ray.get(result)
        except lost_errors() as error:
            raise self._lost() from error
