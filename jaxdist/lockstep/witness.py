"""Having a method note its update in its state, to compare with what its wrappers make of it."""

import jax
import jax.numpy as jnp

from jaxdist.base import trees
from jaxdist.base.trees import Leaf, Tree
from jaxdist.sparse.rows import is_deferred
from jaxdist.state import RuleState, is_state

_KEY = "witness"  # in the tag, which any wrapper keeps or drops with the rest of the state


def _map_rules(fn: Tree, tree: Tree) -> Tree:
    """Over the outermost states of rules that have a center."""

    def visit(node: Tree) -> Tree:
        if isinstance(node, RuleState):
            return node if node.center is None else fn(node)
        return node._replace(inner=_map_rules(fn, node.inner)) if is_state(node) else node

    return jax.tree.map(visit, tree, is_leaf=is_state)


def called(state: Tree, params: Tree) -> Tree:
    leaves = trees.by_path(params)

    def call(node: RuleState) -> RuleState:
        blank = trees.map_with_path(lambda path, _: jnp.zeros_like(leaves[path]), node.center)
        return node._replace(tag={**node.tag, _KEY: blank})

    return _map_rules(call, state)


def noted(update: Tree, state: RuleState) -> tuple[Tree, RuleState]:
    """What a driver returns. Tables are left out, since they would have to be made dense."""
    if _KEY not in state.tag:
        return update, state

    def note(blank: Leaf, leaf: Leaf) -> Leaf:
        return blank if is_deferred(leaf) else leaf

    notes = jax.tree.map(note, state.tag[_KEY], update)
    return update, state._replace(tag={**state.tag, _KEY: notes})


def dismissed(state: Tree) -> tuple[Tree, list[tuple[RuleState, Tree]]]:
    """`state` as it is stored, and each of those rules' states with what it noted."""
    heard = []

    def dismiss(node: RuleState) -> RuleState:
        tag = dict(node.tag)
        heard.append((node, tag.pop(_KEY, None)))
        return node._replace(tag=tag)

    return _map_rules(dismiss, state), heard
