"""Working out how each leaf of a training state is sharded over a mesh's model axes."""

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import meshes, trees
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
    shapes = {path: np.shape(leaf) for path, leaf in trees.by_path(tree).items()}

    def match(path: Path) -> Path | None:
        ends = (
            *(path[:n] for n in range(len(path), -1, -1)),
            *(path[n:] for n in range(1, len(path))),
        )
        return next(
            (end for end in ends if end in given and len(given[end]) <= len(shapes[path])), None
        )

    matches, states = {path: match(path) for path in shapes}, find_states(tree)
    if unused := set(given) - set(matches.values()):
        raise ValueError(
            f"specs names {trees.spell(min(unused))}, but no leaf with that path has enough axes "
            "for it. Give specs the structure of the tree, or of its parameters."
        )
    own = {path for path in shapes if any(state.holds(path) for state in states)}
    others = {(matches[path], shape) for path, shape in shapes.items() if path not in own}

    def choose(path: Path, leaf: Leaf) -> P:
        key, shape = matches[path], shapes[path]
        if key is None or path not in own:
            return P() if key is None else given[key]
        # jaxdist's own state also has counters, queues of a parameter, and some of its rows.
        queued = (key, shape) not in others and (key, shape[1:]) in others
        spec = P(*[None] * queued, *given[key]) if trees.is_float(leaf) else P()
        return meshes.fitted(spec, shape, layout.mesh)

    return trees.map_with_path(choose, tree)


def _present_spec(leaf: Leaf, model_axes: tuple[str, ...]) -> P:
    sharding = getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and set(meshes.axes_in(sharding.spec)) <= set(
        model_axes
    ):
        return sharding.spec
    return P()
