"""Gradient accumulation that communicates once a window."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxdist.base import arguments, collectives, trees
from jaxdist.base.collectives import DEFAULT_AXIS, AxisName, Group
from jaxdist.base.trees import Flag, Tree
from jaxdist.freezing import freeze, thaw
from jaxdist.lockstep import closing, weights
from jaxdist.lockstep.transformation import with_flush
from jaxdist.lockstep.wrapper import Wrapper
from jaxdist.sparse.rows import sparse_paths
from jaxdist.state import Tag, check_unstacked, fresh_state, make_tag, same_types


class AccumulateState(NamedTuple):
    """`total` is the sum of the `held` gradients that `inner` has not seen; `step` counts its.

    A weighted `total` needs the sum of its weights, and a field more would change the stored
    layout. So `held` is then negative, with the bits of minus that sum as a float32.
    """

    tag: Tag
    step: jax.Array
    micro_steps: jax.Array
    held: jax.Array
    total: Tree
    inner: Tree


class Accumulate(Wrapper):
    every: int

    def init(self, params: Tree) -> AccumulateState:
        trees.check_parameters(params)
        inner, zero = self.tx.init(params), jnp.zeros((), jnp.int32)
        tag = make_tag("accumulate", self.axes_around(inner))
        state = AccumulateState(tag, zero, zero, zero, trees.wide_zeros(params), inner)
        return fresh_state(state, params)

    def update(
        self,
        updates: Tree,
        state: AccumulateState,
        params: Tree | None = None,
        *,
        flush: Flag = False,
        worker_weight: ArrayLike | None = None,
        **extra: Tree,
    ) -> tuple[Tree, AccumulateState]:
        if closing.is_asked(state):
            return closing.answer(self, updates, state, params)
        check_unstacked(state, AccumulateState, "accumulate")
        trees.check_same_shapes("the gradients", updates, "the tree given to init", state.total)
        if tables := sparse_paths(updates):
            raise ValueError(
                f"The gradient of {tables[0]} is a RowSparse, which accumulate could hold only as "
                "a whole table. Use a larger batch instead, or call to_dense() on it."
            )
        Group(self._axes(state)).check_not_summed(updates, params)

        weight = None if worker_weight is None else weights.checked(worker_weight)
        total = optax.tree.add(
            state.total, updates if weight is None else weights.scaled(updates, weight)
        )
        micro_steps, amount = (
            state.micro_steps + 1,
            weights.held(state.held) + (1 if weight is None else weight),
        )
        weighted = (state.held < 0) | (weight is not None)
        held = jnp.where(weighted, weights.as_held(amount), state.held + 1)
        full = jnp.where(weighted, micro_steps % self.every == 0, held >= self.every) | flush
        extra = with_flush(extra, flush, state.inner)
        extra = weights.passed_on(extra, None if weight is None else amount, state.inner)
        new = state._replace(micro_steps=micro_steps, held=held, total=total)
        update, new = self._emptied_if(full, new, updates, params, extra)
        return update, same_types(new, state)

    def close(
        self, state: AccumulateState, params: Tree, extra: dict[str, Tree]
    ) -> tuple[Tree, Tree]:
        update, new = self._emptied_if(state.held != 0, state, params, params, extra)
        rest, new = super().close(new, optax.apply_updates(params, update), extra)
        return optax.tree.add(update, rest), same_types(new, state)

    def _axes(self, state: AccumulateState) -> tuple[str, ...]:
        # Accumulating needs no axis, so an unbound one is left for `tx` to refuse.
        return tuple(filter(collectives.is_bound, self.axes_around(state.inner)))

    def _emptied_if(
        self, full: Flag, state: AccumulateState, like: Tree, params: Tree, extra: dict[str, Tree]
    ) -> tuple[Tree, AccumulateState]:
        mean = trees.keep_dtypes(weights.mean_held(state.total, state.held), like)
        update, inner = self.step_if(full, self._axes(state), mean, state.inner, params, extra)
        held, total = jax.tree.map(lambda x: jnp.where(full, 0, x), (state.held, state.total))
        return update, state._replace(step=state.step + full, held=held, total=total, inner=inner)


def accumulate(
    tx: optax.GradientTransformation, every: int, *, axis_name: AxisName = DEFAULT_AXIS
) -> optax.GradientTransformationExtraArgs:
    """Feeds `tx` the mean of `every` micro-batch gradients, with one exchange for all of them.

    `optax.MultiSteps` runs its inner optimizer, collectives included, on every micro-step.
    This runs it on the last alone, and returns zeros on the others. With `worker_weight` the mean
    is a weighted one, and windows end on multiples of `every` micro-steps, also after a flush.

    Args:
        tx: The optimizer, distributed or not. It gets the last micro-step's extra arguments.
        every: Micro-batches in one step of `tx`. `flush=True` closes a window early.
        axis_name: The workers' axes. Those of a jaxdist `tx` are found without it.

    Returns:
        The accumulating optimizer.

    Examples:
        >>> import jaxdist, numpy as np, optax
        >>> loss, data = lambda w, x: ((w - x) ** 2).mean(), np.full(64, 3.0)
        >>> tx = jaxdist.accumulate(jaxdist.synchronous(optax.sgd(0.25)), 4)
        >>> result = jaxdist.fit(loss, 0.0, tx, data, steps=8, workers=2)
        >>> round(float(result.params), 2), result.metrics["exchanges"]
        (2.25, 2)
    """
    tx, frozen = thaw(arguments.transformation("tx", tx))
    every = arguments.whole_number("every", every)
    return freeze(Accumulate(tx, collectives.axis_names(axis_name), every).transformation(), frozen)
