"""Seeing what kind of optimizer `fit` was given."""

import dataclasses

import jax
import optax

from jaxdist.algorithms.synchronous import synchronous
from jaxdist.algorithms.wrapper import Wrapper
from jaxdist.lockstep import driver_of
from jaxdist.state import find_states
from jaxdist.trees import Tree


def distributed(
    optimizer: optax.GradientTransformationExtraArgs, params: Tree
) -> optax.GradientTransformationExtraArgs:
    """`optimizer` if it has a rule anywhere inside, and otherwise its synchronous form."""
    # optax's wrappers hide a rule, but not its state.
    if any(state.is_rule for state in find_states(jax.eval_shape(optimizer.init, params))):
        return optimizer
    wrapper = driver_of(optimizer)
    if isinstance(wrapper, Wrapper):
        return dataclasses.replace(wrapper, tx=distributed(wrapper.tx, params)).transformation()
    return synchronous(optimizer)


def skips_nonfinite(optimizer: optax.GradientTransformation, params: Tree) -> bool:
    """Whether the user has asked for bad gradients to be stepped over."""
    state = jax.eval_shape(optimizer.init, params)
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.ApplyIfFiniteState))
    return any(found.method == "skip_nonfinite" for found in find_states(state)) or any(
        isinstance(node, optax.ApplyIfFiniteState) for node in nodes
    )
