"""Working out how each leaf of a training state is sharded over a mesh's model axes."""

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import abstract, meshes, trees
from jaxdist.base.trees import Leaf, Path, Tree
from jaxdist.state import find_states
from jaxdist.workers.layout import Layout


def model_specs(tree: Tree, specs: Tree | None, layout: Layout) -> Tree:
    """One `PartitionSpec` for each leaf of `tree`.

    A spec applies to the leaves under its path, and to those whose path ends in it. That is how
    specs for the parameters reach optimizer moments and centers.
    """
    model_axes = layout.model_axes
    if specs is None:
        return jax.tree.map(lambda leaf: _present_spec(leaf, model_axes), tree)
    given = trees.by_path(specs)
    for path, spec in given.items():
        if not isinstance(spec, P) or not set(meshes.axes_in(spec)) <= set(model_axes):
            raise ValueError(
                f"specs has {spec!r} at {trees.spell(path)}, but needs a PartitionSpec over the "
                f"mesh's model axes, {model_axes}. Leave the worker axis out: it is added for you."
            )
    unused, states = set(given), find_states(tree)
    firsts: dict[Path, tuple[int, ...]] = {}

    def choose(path: Path, leaf: Leaf) -> P:
        starts = [path[:n] for n in range(len(path), -1, -1)]
        for match in (*starts, *(path[n:] for n in range(1, len(path)))):
            if match in given and len(given[match]) <= np.ndim(leaf):
                unused.discard(match)
                # The first leaf that a spec is for is the parameter, and the others are its state.
                first = firsts.setdefault(match, np.shape(leaf))
                if match not in starts and first != np.shape(leaf):
                    return abstract.spec_like(given[match], first, np.shape(leaf), layout.mesh)
                if any(state.holds(path) for state in states):  # it has counters and cut leaves too
                    spec = given[match] if trees.is_float(leaf) else P()
                    return meshes.fitted(spec, np.shape(leaf), layout.mesh)
                return given[match]
        return P()

    chosen = trees.map_with_path(choose, tree)
    if unused:
        raise ValueError(
            f"specs names {trees.spell(min(unused))}, but no leaf with that path has enough axes "
            "for it. Give specs the structure of the tree, or of its parameters."
        )
    return chosen


def _present_spec(leaf: Leaf, model_axes: tuple[str, ...]) -> P:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and set(meshes.axes_in(sharding.spec)) <= set(
        model_axes
    ):
        return sharding.spec
    return P()
