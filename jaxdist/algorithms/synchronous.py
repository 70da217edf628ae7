"""Data parallelism: one optimizer steps on the workers' mean gradient."""

import contextlib

import jax
import jax.numpy as jnp
import optax

from jaxdist.base import arguments, trees
from jaxdist.base.collectives import DEFAULT_AXIS, AxisName
from jaxdist.base.trees import Count, Tree
from jaxdist.codecs.summing import AnyCodec
from jaxdist.freezing import Frozen
from jaxdist.lockstep.transformation import from_rule
from jaxdist.rule import Context, Rule
from jaxdist.sparse.rows import explaining


class Synchronous(Rule):
    name = "synchronous"

    def __init__(self, inner: optax.GradientTransformation) -> None:
        self.inner = arguments.transformation("inner", inner)

    def init_shared(self, center: Tree) -> Tree:
        return self.inner.init(center)

    def commit(
        self, shared: Tree, center: Tree, total: Tree, count: Count, context: Context
    ) -> tuple[Tree, Tree]:
        mean = trees.divide(total, count)
        narrow = mean if center is None else trees.keep_dtypes(mean, center)
        own = [*map(trees.dtype_of, jax.tree.leaves(center))]
        with explaining(mean):
            if own and context.dtypes and list(context.dtypes) != own:
                # Gradients that came wider than the weights stay so, unless `inner` has a branch
                # that needs its state's types to stay as they are.
                wide = map(jnp.promote_types, context.dtypes, own)
                like = jax.tree.map(lambda _: jnp.zeros((), next(wide)), center)
                with contextlib.suppress(TypeError):
                    mean = trees.keep_dtypes(mean, like)
                    return self.inner.update(mean, shared, center, **context.extra)
            return self.inner.update(narrow, shared, center, **context.extra)


def synchronous(
    inner: optax.GradientTransformation,
    *,
    codec: AnyCodec | None = None,
    frozen: Frozen | None = None,
    axis_name: AxisName = DEFAULT_AXIS,
) -> optax.GradientTransformationExtraArgs:
    """Steps `inner` on the mean of the workers' gradients, summed in float32 at least.

        x ← x + inner(mean(g))

    Args:
        inner: Any optax optimizer. Its state is the same on every worker.
        codec: Compresses the gradients; see `jaxdist.codecs`.
        frozen: True for the leaves to leave out, or a function that makes such a mask of the
            parameters, as for `optax.freeze`. They are not updated or sent, and have no state.
        axis_name: The mapped axis or axes that workers lie along, or None for one worker.

    Returns:
        The distributed optimizer.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxdist, optax
        >>> tx = jaxdist.synchronous(optax.sgd(1.0))
        >>> step = lambda grad: tx.update(grad, tx.init(0.0))[0]
        >>> jax.vmap(step, axis_name="workers")(jnp.array([1.0, 3.0])).tolist()
        [-2.0, -2.0]

    References:
        Goyal et al., Accurate, Large Minibatch SGD: Training ImageNet in 1 Hour, 2017.
    """
    return from_rule(Synchronous(inner), axis_name=axis_name, frozen=frozen, codec=codec)
