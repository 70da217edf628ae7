"""Making sure that what optax has put around a method lets it do its work."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist.base import abstract, processes, trees
from jaxdist.base.branching import branch
from jaxdist.base.collectives import DEFAULT_AXIS, Group
from jaxdist.base.trees import Tree
from jaxdist.lockstep import witness
from jaxdist.sparse.rows import is_deferred
from jaxdist.state import Found, RuleState, find_states, outermost

_AXES = (DEFAULT_AXIS,)


def check_centers(optimizer: optax.GradientTransformation, params: Tree) -> None:
    """Before training."""
    shapes = {path: np.shape(leaf) for path, leaf in trees.by_path(params).items()}
    states = find_states(abstract.shapes(optimizer.init, params))
    for state in outermost([state for state in states if state.under("center")]):
        for path, leaf in state.under("center").items():
            if shapes.get(path) != leaf.shape:
                raise ValueError(
                    f"{state.method} is shown a leaf {trees.spell(path)} of shape {leaf.shape} "
                    "that the model lacks, so its center is no model. Move the transformation "
                    "around it, such as optax.flatten, into its inner optimizer."
                )


def bad_for_all(grads: Tree, state: Tree) -> Tree:
    """Under `optax.apply_if_finite`, a worker that skipped alone would miss a collective."""
    kind = optax.ApplyIfFiniteState
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, kind))
    if not any(isinstance(node, kind) and find_states(node) for node in nodes):
        return grads

    # Leaf by leaf, since the guard may be on a part of the model.
    flags = [~jnp.isfinite(x).all() for x in jax.tree.leaves(grads) if trees.is_float(x)]
    counts = iter(Group(_AXES).sum(jnp.stack(flags).astype(jnp.int32)))
    return trees.map_floats(lambda leaf: jnp.where(next(counts) > 0, jnp.nan, leaf), grads)


def audited(before: Tree, after: Tree, updates: Tree, params: Tree) -> tuple[Tree, jax.Array]:
    """`after` without its witnesses, and a fault for `raise_for`. `params` are the new ones."""
    after, heard = witness.dismissed(after)
    made, leaves = trees.by_path(updates, is_deferred), trees.by_path(params)
    codes = {path: number for number, path in enumerate(leaves, 1)}
    pairs = [
        (path, note, state.traffic.exchanges[0] != old.traffic.exchanges[0])
        for (state, notes), (old, _) in zip(heard, witness.dismissed(before)[1], strict=True)
        for path, note in trees.by_path(notes).items()
    ]
    loose = [path for path in leaves if path not in {path for path, _, _ in pairs}]
    pairs = [(p, x, due) for p, x, due in pairs if made[p] is not x and not is_deferred(made[p])]
    if not (pairs or loose):
        return after, jnp.int32(0)

    def look() -> jax.Array:
        group = Group(_AXES)
        faults = [
            codes[path] * (due & ((made[path] != note) & jnp.isfinite(note)).any())
            for path, note, due in pairs
        ]
        alike = group.agree([leaves[path] for path in loose]) if loose else []
        faults += [(codes[p] + len(codes)) * ~same for p, same in zip(loose, alike, strict=True)]
        return group.max(jnp.stack(faults).max().astype(jnp.int32))

    # Leaves that have parted stay apart, so those need a look only ever more seldom.
    old, new = (sum(_exchanges(state)) for state in (before, after))
    due = jnp.stack([(old ^ new) > old, *(due for _, _, due in pairs)]).any()
    return after, branch(due, _AXES, look, lambda: jnp.int32(0))


def raise_for(fault: int, params: Tree) -> None:
    parted, place = divmod(fault - 1, len(paths := trees.paths(params)))
    name = trees.spell(paths[place])
    if parted:
        raise ValueError(
            f"The workers' values of leaf {name} have parted, since no jaxdist method exchanges "
            "all of its updates. Put the whole optimizer inside the method, as in "
            "local_sgd(optax.partition(...)), or give this leaf a method of its own."
        )
    raise ValueError(
        f"A transformation after the jaxdist method has changed its update of leaf {name}, so "
        "the workers did not arrive at the center. Make the method the last link of the chain, "
        "with the others in its inner optimizer; to freeze leaves, pass it frozen=."
    )


def exchanges(state: Tree) -> list[int]:
    """On the host, for `flush_was_lost`."""
    return [int(processes.local_part(count)[0, 0]) for count in _counters(state)]


def flush_was_lost(before: list[int], state: Tree) -> bool:
    """Whether the step after `before` left work behind, which it would not with `flush`."""
    states = find_states(state)
    rules = [found for found in states if found.is_rule]
    for rule, old, new in zip(rules, before, exchanges(state), strict=True):
        if rule.under("center") and new - old < _fragment_count(state, rule):
            return True
    windows = [found for found in states if found.method == "accumulate"]
    return any(processes.local_part(found.leaves["held",]).any() for found in windows)


def _fragment_count(tree: Tree, rule: Found) -> int:
    def is_it(node: Tree) -> bool:
        return isinstance(node, RuleState) and node.step is rule.leaves["step",]

    return next(len(node.shared) for node in jax.tree.leaves(tree, is_it) if is_it(node))


def _counters(state: Tree) -> list[jax.Array]:
    return [found.leaves["traffic", "exchanges"] for found in find_states(state) if found.is_rule]


def _exchanges(state: Tree) -> list[jax.Array]:
    return [counter[0] for counter in _counters(state)]
