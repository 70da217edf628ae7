"""Asynchronous elastic averaging for worker loops of your own."""

import jax
import optax

from jaxdist import arguments
from jaxdist.algorithms import elastic_averaging
from jaxdist.host import intake
from jaxdist.host.replica import Arithmetic, Replica
from jaxdist.host.server import Reply
from jaxdist.host.shared import SharedParams
from jaxdist.rule import Context
from jaxdist.trees import Tree


class ElasticAveraging:
    """One worker, which explores with `inner` and exchanges with the shared center at its own pace.

    Use it from one thread. Its exchanges with the center are atomic.

    Args:
        shared: The center. The worker starts from its present value.
        inner: Any optax optimizer.
        worker_id: Picks the worker's device.
        alpha: The share of the gap to the center that an exchange moves, below 1.
        sync_every: Steps from one exchange to the next.
    """

    def __init__(
        self,
        shared: SharedParams,
        inner: optax.GradientTransformation,
        *,
        worker_id: int,
        alpha: float,
        sync_every: int = 10,
    ) -> None:
        self._shared = arguments.instance("shared", shared, SharedParams)
        worker = arguments.whole_number("worker_id", worker_id, minimum=0)
        alpha = arguments.number_between("alpha", alpha, 0, 1)
        rule = elastic_averaging.ElasticAveraging(inner, sync_every, 1.0, alpha)
        arithmetic = Arithmetic(rule, None, shared._like, 1)
        self._replica = Replica(arithmetic, worker, shared.snapshot(), intake.device_for(worker))

        @jax.jit
        def exchange(center: Tree, message: Tree) -> tuple[Tree, Tree]:
            context = Context(0, worker, 1)
            contribution = rule.meet(center, message, context)
            change, _ = rule.commit(None, center, contribution, 1, context)
            return optax.apply_updates(center, change), contribution

        self._exchange = exchange

    def step(self, grads: Tree) -> None:
        """Takes a step, with an exchange if one is due. Bad gradients raise and change nothing."""
        grads = intake.checked("the gradients", grads, self._shared._like, self._replica.device)
        self._replica.step(grads, None, self._push)

    def get_parameters(self) -> Tree:
        """The worker's own parameters, as a copy that never changes afterwards."""
        return intake.copy_to(self._replica.state.params, self._replica.device)

    def _push(self, fragment: int, message: Tree) -> Reply:
        intake.check_finite("the worker's parameters", message)
        with self._shared._lock:
            center, contribution = self._exchange(self._shared._wide_copy(), message)
            self._shared._overwrite(center)
        return Reply(True, 0, center, contribution)
