"""Closing a run after its last step: what `flush=True` on that step would have added to it."""

import dataclasses
from typing import Protocol

import jax
import jax.numpy as jnp
import optax

from jaxdist.base import arguments, trees
from jaxdist.base.trees import Tree
from jaxdist.state import find_states, holds_work, is_state

_ASKING = "?"


class Driver(Protocol):
    def close(self, state: Tree, params: Tree, extra: dict[str, Tree]) -> tuple[Tree, Tree]: ...


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Question:
    """Rides in a state's tag through any wrappers, to find the driver that the state belongs to."""

    driver: Driver | None = None
    params: Tree = None
    update: Tree = None


def is_asked(state: Tree) -> bool:
    return is_state(state) and _ASKING in state.tag


def answer(driver: Driver, grads: Tree, state: Tree, params: Tree | None) -> tuple[Tree, Tree]:
    """What a driver's `update` returns instead of a step, if its state `is_asked`."""
    question, like = state.tag[_ASKING], grads if params is None else params
    question.driver, question.params = driver, like
    question.update = jax.tree.map(jnp.zeros_like, like)
    return question.update, state


def close(
    tx: optax.GradientTransformationExtraArgs, state: Tree, params: Tree, extra: dict[str, Tree]
) -> tuple[Tree, Tree]:
    """The update that hands in the work of all jaxdist optimizers in `tx`, and the new state."""
    nothing = jax.tree.map(jnp.zeros_like, params)
    if not holds_work(state):
        return nothing, state
    nodes, structure = jax.tree.flatten(state, is_state)
    questions = {i: _Question() for i, node in enumerate(nodes) if is_state(node)}
    asking = [
        node._replace(tag={**node.tag, _ASKING: questions[i]}) if i in questions else node
        for i, node in enumerate(nodes)
    ]
    # Only traced: nothing reads what the wrappers make of it.
    passed, _ = tx.update(nothing, jax.tree.unflatten(structure, asking), params, **extra)
    moved, passed = trees.by_path(nothing), trees.by_path(passed)
    for i, question in questions.items():
        if question.driver and holds_work(nodes[i]):
            own = _as_seen(question, nodes[i], params, passed)
            update, nodes[i] = question.driver.close(nodes[i], own, extra)
            moved |= {path: moved[path] + x for path, x in trees.by_path(update).items()}
    return trees.map_with_path(lambda path, _: moved[path], params), jax.tree.unflatten(
        structure, nodes
    )


def flush(
    tx: optax.GradientTransformation, opt_state: Tree, params: Tree, **extra: Tree
) -> tuple[Tree, Tree]:
    """Ends a run in an exchange, whatever is wrapped around the method.

    Call it on every worker, as you would `tx.update`, once the last step's updates are applied. It
    hands in what a period or an `accumulate` window still holds.

    Args:
        tx: The whole optimizer.
        opt_state: One worker's state of it.
        params: That worker's parameters.
        **extra: Any extra arguments that `tx.update` needs.

    Returns:
        The updates to apply, and the new state.

    Examples:
        >>> import jaxdist, optax
        >>> tx = optax.MultiSteps(jaxdist.local_sgd(sync_every=10, axis_name=None), 1)
        >>> updates, state = tx.update(3.0, tx.init(0.0), 0.0)
        >>> updates, state = jaxdist.flush(tx, state, 3.0)
        >>> float(jaxdist.eval_params(state, 3.0 + updates))
        3.0
    """
    if not find_states(opt_state):
        raise ValueError("opt_state holds no jaxdist state. Call flush(tx, opt_state, params).")
    return close(arguments.transformation("tx", tx), opt_state, params, extra)


def instead_of_step(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """For a rule to call in place of `inner`."""
    inner = optax.with_extra_args_support(inner)
    return optax.GradientTransformationExtraArgs(
        inner.init, lambda _, state, params=None, **extra: close(inner, state, params, extra)
    )


def _as_seen(question: _Question, state: Tree, params: Tree, passed: Tree) -> Tree:
    """The part of `params` that the driver was given."""
    leaves, states = trees.by_path(params), find_states(state)
    # A move to the center is one of the parameters. A step may be meant for a later link to scale.
    steps = not states[0].under("center")
    for path, leaf in trees.by_path(question.update).items():
        fits = path in leaves and jnp.shape(leaves[path]) == leaf.shape
        if not fits or (steps and passed[path] is not leaf):
            raise ValueError(
                f"{states[0].method} holds work that cannot be handed in between two steps, since "
                f"a transformation around it changes leaf {trees.spell(path)}. Make it the "
                "outermost, with the others inside it."
            )
    return trees.map_with_path(lambda path, _: leaves[path], question.params)
