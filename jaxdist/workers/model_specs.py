"""Working out how each leaf of a training state is sharded over a mesh's model axes."""

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import trees
from jaxdist.base.trees import Leaf, Path, Tree


def model_specs(tree: Tree, specs: Tree | None, model_axes: tuple[str, ...]) -> Tree:
    """One `PartitionSpec` for each leaf of `tree`.

    A spec applies to the leaves under its path, and to those whose path ends in it. That is how
    specs for the parameters reach optimizer moments and centers.
    """
    if specs is None:
        return jax.tree.map(lambda leaf: _present_spec(leaf, model_axes), tree)
    given = trees.by_path(specs)
    for path, spec in given.items():
        if not isinstance(spec, P) or not _axes_in(spec) <= set(model_axes):
            raise ValueError(
                f"specs has {spec!r} at {trees.spell(path)}, but needs a PartitionSpec over the "
                f"mesh's model axes, {model_axes}. Leave the worker axis out: it is added for you."
            )
    unused = set(given)

    def choose(path: Path, leaf: Leaf) -> P:
        starts = [path[:n] for n in range(len(path), -1, -1)]
        for match in (*starts, *(path[n:] for n in range(1, len(path)))):
            if match in given and len(given[match]) <= np.ndim(leaf):
                unused.discard(match)
                return given[match]
        return P()

    layout = trees.map_with_path(choose, tree)
    if unused:
        raise ValueError(
            f"specs names {trees.spell(min(unused))}, but no leaf with that path has enough axes "
            "for it. Give specs the structure of the tree, or of its parameters."
        )
    return layout


def _axes_in(spec: P) -> set[str]:
    return set(jax.tree.leaves(tuple(spec)))


def _present_spec(leaf: Leaf, model_axes: tuple[str, ...]) -> P:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and _axes_in(sharding.spec) <= set(model_axes):
        return sharding.spec
    return P()
