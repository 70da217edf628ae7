"""Seeing what kind of optimizer `fit` was given."""

import dataclasses

import jax
import optax

from jaxdist import extras
from jaxdist.algorithms.synchronous import synchronous
from jaxdist.base import trees
from jaxdist.base.collectives import DEFAULT_AXIS
from jaxdist.base.trees import Tree
from jaxdist.lockstep.transformation import Lockstep, driver_of, from_rule
from jaxdist.lockstep.wrapper import Wrapper
from jaxdist.sparse.lazy import lazy
from jaxdist.state import find_states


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


def by_rows(
    optimizer: optax.GradientTransformationExtraArgs, params: Tree
) -> optax.GradientTransformationExtraArgs:
    """`optimizer` with its innermost part made `lazy`, where that part can be reached."""
    driver = driver_of(optimizer)
    if isinstance(driver, Wrapper):
        return dataclasses.replace(driver, tx=by_rows(driver.tx, params)).transformation()
    if isinstance(driver, Lockstep):
        rule = driver.rule.map_inner(lambda inner: by_rows(inner, params))
        return from_rule(rule, axis_name=driver.axes, codec=driver.codec)
    return optimizer if find_states(jax.eval_shape(optimizer.init, params)) else lazy(optimizer)


def skips_nonfinite(optimizer: optax.GradientTransformation, params: Tree) -> bool:
    """Whether the user has asked for bad gradients to be stepped over."""
    state = jax.eval_shape(optimizer.init, params)
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.ApplyIfFiniteState))
    return any(found.method == "skip_nonfinite" for found in find_states(state)) or any(
        isinstance(node, optax.ApplyIfFiniteState) for node in nodes
    )


def extra_for(optimizer: optax.GradientTransformation, loss: jax.Array) -> dict[str, Tree]:
    """A rule averages the loss where it has to. What optax puts around one must agree."""
    own = not is_wrapped(optimizer)
    return {"value": trees.widen(loss) if own else extras.mean_value(loss, (DEFAULT_AXIS,))}


def is_wrapped(optimizer: optax.GradientTransformation) -> bool:
    """Whether anything but jaxdist's own wrappers is around the method."""
    while isinstance(driver := driver_of(optimizer), Wrapper):
        optimizer = driver.tx
    return not isinstance(driver, Lockstep)
