"""The types by which `shard_map` tracks the axes that a value differs along."""

import jax
from jax import lax

from jaxdist.base.trees import Leaf, Tree


def axes_of(tree: Tree) -> frozenset[str]:
    axes = (jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree))
    return frozenset().union(*axes)


def vary(leaf: Leaf, axes: frozenset[str]) -> Leaf:
    missing = axes - axes_of(leaf)
    return lax.pcast(leaf, tuple(sorted(missing)), to="varying") if missing else leaf


def vary_with(tree: Tree, source: Tree) -> Tree:
    """Marks every leaf of `tree` as varying over the axes that anything in `source` does."""
    axes = axes_of(source)
    return jax.tree.map(lambda leaf: vary(leaf, axes), tree)


def vary_like(tree: Tree, like: Tree) -> Tree:
    """Marks each leaf of `tree` as varying over the axes that its twin in `like` does."""
    return jax.tree.map(lambda leaf, twin: vary(leaf, axes_of(twin)), tree, like)


def is_tracked(axis: str) -> bool:
    """False under pmap, vmap and check_vma=False."""
    return axis in axes_of(lax.axis_index(axis))
