"""`worker_weight`, which makes the mean over workers a weighted one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxdist import extras
from jaxdist.base import trees
from jaxdist.base.trees import Tree
from jaxdist.rule import Context, Rule
from jaxdist.state import RuleState, find_states


def checked(weight: ArrayLike) -> jax.Array:
    """A traced weight below zero cannot raise, so it turns into a NaN."""
    if jnp.shape(weight) or (not isinstance(weight, jax.Array) and not np.greater_equal(weight, 0)):
        raise ValueError(
            f"worker_weight must be one number for each worker, 0 or more, but got {weight!r}. "
            "Pass a count, such as mask.sum()."
        )
    weight = jnp.asarray(weight, jnp.float32)
    return jnp.where(weight < 0, jnp.nan, weight)


def scaled(tree: Tree, weight: jax.Array) -> Tree:
    """A weight of zero also silences a NaN, such as the mean over no tokens is."""
    return trees.map_floats(lambda x: jnp.where(weight == 0, 0, x * weight), trees.widen(tree))


def silenced(grads: Tree, weight: jax.Array) -> Tree:
    return trees.map_floats(lambda x: jnp.where(weight == 0, 0, x), grads)


def passed_on(
    extra: dict[str, Tree], weight: jax.Array | None, inner_state: Tree
) -> dict[str, Tree]:
    """An inner optimizer gets the weight only if it has jaxdist state."""
    takes = weight is not None and find_states(inner_state)
    return {**extra, "worker_weight": weight} if takes else extra


def weighed(
    rule: Rule, axes: tuple[str, ...], state: RuleState, context: Context, weight: jax.Array
) -> Context:
    """`context` with the worker's `share`, or with the weight left to an inner optimizer."""
    nested = bool(find_states(state.local))
    if rule.sync_every is not None and nested and not rule.warmup_steps:
        return dataclasses.replace(context, extra=passed_on({**context.extra}, weight, state.local))
    if rule.sync_every is not None:
        raise ValueError(
            f"{rule.name} merges whole periods, so worker_weight, which is one step's, does not "
            "apply to it. Leave it out, or have an inner synchronous or accumulate take it, "
            "without warmup_steps."
        )
    if nested or rule.reduces == "sum":
        what = "the updates of an inner jaxdist optimizer" if nested else "a sum and no mean"
        raise ValueError(
            f"{rule.name} shares {what}, which worker_weight cannot weigh. Leave it out, or use "
            "synchronous, with any accumulate around it."
        )
    mean = extras.mean_value(weight, axes)
    share = jnp.where(mean == 0, 0, weight / mean)
    extra = passed_on({**context.extra}, mean, state.shared)
    return dataclasses.replace(context, extra=extra, share=share)


def agreed(context: Context, axes: tuple[str, ...]) -> Context:
    """For what all workers compute alike: with their mean as the loss, weighted as they are."""

    def mean(tree: Tree) -> Tree:
        own = tree if context.share is None else scaled(tree, context.share)
        return extras.mean_value(own, axes)

    return dataclasses.replace(context, extra=extras.of_mean_loss(context.extra, mean))


def held(stored: jax.Array) -> jax.Array:
    """The sum of the weights in a window of `accumulate`, from its field `held`."""
    return jnp.where(stored < 0, -stored.view(jnp.float32), stored)


def as_held(amount: jax.Array) -> jax.Array:
    return amount.astype(jnp.float32).view(jnp.int32) | jnp.int32(-(2**31))


def mean_held(total: Tree, stored: jax.Array) -> Tree:
    return trees.divide(total, jnp.where(held(stored) == 0, 1, held(stored)))
