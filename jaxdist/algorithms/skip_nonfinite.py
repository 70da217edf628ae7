"""Skipping a step on every worker when any has a bad gradient."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxdist.base import arguments, collectives, trees, varying
from jaxdist.base.branching import branch
from jaxdist.base.collectives import DEFAULT_AXIS, AxisName, Group
from jaxdist.base.trees import Flag, Tree
from jaxdist.freezing import freeze, thaw
from jaxdist.lockstep import closing, weights
from jaxdist.lockstep.transformation import with_flush
from jaxdist.lockstep.wrapper import Wrapper
from jaxdist.sparse import rows
from jaxdist.state import Tag, check_unstacked, fresh_state, holds_work, make_tag, same_types


class SkipState(NamedTuple):
    """`step` counts the steps that `inner` took, and `skipped` the others."""

    tag: Tag
    step: jax.Array
    skipped: jax.Array
    inner: Tree


class SkipNonfinite(Wrapper):
    def init(self, params: Tree) -> SkipState:
        inner, zero = self.tx.init(params), jnp.zeros((), jnp.int32)
        tag = make_tag("skip_nonfinite", self.axes_around(inner))
        return fresh_state(SkipState(tag, zero, zero, inner), params)

    def update(
        self,
        updates: Tree,
        state: SkipState,
        params: Tree | None = None,
        *,
        flush: Flag = False,
        worker_weight: ArrayLike | None = None,
        **extra: Tree,
    ) -> tuple[Tree, SkipState]:
        if closing.is_asked(state):
            return closing.answer(self, updates, state, params)
        check_unstacked(state, SkipState, "skip_nonfinite")
        axes = self.axes_around(state.inner)
        group = Group(axes)
        group.check_not_summed(updates, params)
        weight = None if worker_weight is None else weights.checked(worker_weight)
        updates = updates if weight is None else weights.silenced(updates, weight)
        veto = ~trees.all_finite((updates, weight))
        vetoes = varying.vary_with(veto.astype(jnp.int32), updates)
        finite = group.sum(vetoes) == 0
        passed = weights.passed_on(with_flush(extra, flush, state.inner), weight, state.inner)
        update, inner = stepped = self.step_if(finite, axes, updates, state.inner, params, passed)
        if flush is not False and holds_work(inner):
            like = updates if params is None else params

            def close() -> tuple[Tree, Tree]:
                rest, closed = closing.close(self.tx, stepped[1], like, extra)
                return rows.settle(trees.keep_dtypes(rest, like), like, stepped[0]), closed

            update, inner = branch(flush & ~finite, axes, close, lambda: stepped)
        new = SkipState(state.tag, state.step + finite, state.skipped + ~finite, inner)
        return update, same_types(new, state)


def skip_nonfinite(
    tx: optax.GradientTransformation, *, axis_name: AxisName = DEFAULT_AXIS
) -> optax.GradientTransformationExtraArgs:
    """Makes every worker skip a step on which any worker's gradient is NaN or infinite.

    `optax.apply_if_finite` around a distributed optimizer deadlocks, because only the worker with
    the bad gradient skips the collective. This votes first, which costs a scalar all-reduce on
    every step. Periodic methods need no vote: put `optax.apply_if_finite` inside them.

    Args:
        tx: The optimizer. A skipped step leaves its state untouched.
        axis_name: The axes to vote over. Those of a jaxdist `tx` are found without it.

    Returns:
        The guarded optimizer. `metrics` reports its count as `skipped`.

    Examples:
        >>> import jaxdist, numpy as np, optax
        >>> data = lambda worker, start: np.float32([1, np.nan if worker else 1, 1])
        >>> tx = jaxdist.skip_nonfinite(jaxdist.synchronous(optax.sgd(1.0)))
        >>> result = jaxdist.fit(lambda w, x: w * x, 0.0, tx, data, steps=3, workers=2)
        >>> float(result.params), result.metrics["skipped"]
        (-2.0, 1)
    """
    tx, frozen = thaw(arguments.transformation("tx", tx))
    return freeze(SkipNonfinite(tx, collectives.axis_names(axis_name)).transformation(), frozen)
