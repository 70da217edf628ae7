"""Data parallelism: one optimizer steps on the workers' mean gradient."""

from typing import Any

import optax

from jaxdist import arguments, trees
from jaxdist.codecs.exchange import AnyCodec
from jaxdist.collectives import DEFAULT_AXIS, AxisName
from jaxdist.lockstep import from_rule
from jaxdist.rule import Context, Rule
from jaxdist.sparse.rows import explaining
from jaxdist.trees import Tree


class Synchronous(Rule):
    name = "synchronous"

    def __init__(self, inner: optax.GradientTransformation) -> None:
        self.inner = arguments.transformation("inner", inner)

    def init_shared(self, center: Tree) -> Tree:
        return self.inner.init(center)

    def commit(
        self, shared: Tree, center: Tree, total: Tree, count: Any, context: Context
    ) -> tuple[Tree, Tree]:
        mean = trees.divide(total, count)
        if center is not None:
            mean = trees.keep_dtypes(mean, center)
        with explaining(mean):
            return self.inner.update(mean, shared, center, **context.extra)


def synchronous(
    inner: optax.GradientTransformation,
    *,
    codec: AnyCodec | None = None,
    axis_name: AxisName = DEFAULT_AXIS,
) -> optax.GradientTransformationExtraArgs:
    """Steps `inner` on the mean of the workers' gradients, summed in float32 at least.

    Args:
        inner: Any optax optimizer. Its state is the same on every worker.
        codec: Compresses the gradients; see `jaxdist.codecs`.
        axis_name: The mapped axis or axes that workers lie along, or None for one worker.

    Returns:
        The distributed optimizer.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxdist, optax
        >>> tx = jaxdist.synchronous(optax.sgd(1.0))
        >>> step = lambda grad: tx.update(grad, tx.init(0.0))[0]
        >>> jax.vmap(step, axis_name="workers")(jnp.array([1.0, 3.0])).tolist()
        [-2.0, -2.0]
    """
    return from_rule(Synchronous(inner), axis_name=axis_name, codec=codec)
