"""Putting state and batches on the workers' devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxdist.base import processes, trees
from jaxdist.base.trees import Leaf, Path, Tree
from jaxdist.state import find_states
from jaxdist.workers.layout import Layout
from jaxdist.workers.model_specs import model_specs


def replicate(layout: Layout, tree: Tree, specs: Tree | None) -> Tree:
    _check_arrays("replicate", tree)
    states = find_states(tree)
    if any(state.stacked for state in states):
        raise ValueError("This state is already stacked over workers. Replicate it only once.")
    specs = model_specs(tree, specs, layout.model_axes)

    def stack(path: Path, leaf: jax.Array) -> jax.Array:
        if trees.is_key(leaf) and not any(state.holds(path, "shared") for state in states):
            return jax.vmap(functools.partial(trees.fold_in, leaf))(jnp.arange(layout.size))
        return jnp.broadcast_to(leaf, (layout.size, *leaf.shape))

    def stack_all(tree: Tree) -> Tree:
        return trees.map_with_path(stack, trees.keep_dtypes(tree, tree))

    shardings = jax.tree.map(lambda spec: NamedSharding(layout.mesh, spec), specs)
    if layout.mesh.is_multi_process:
        tree = jax.tree.map(processes.put_everywhere, processes.from_first(tree), shardings)
    with jax.set_mesh(layout.mesh):
        tree = jax.device_put(tree, shardings)
        return jax.jit(stack_all, out_shardings=jax.tree.map(layout.stacked, specs))(tree)


def split(batch: Tree, count: int) -> Tree:
    _check_arrays("shard", batch)

    def stacked(path: Path, leaf: Leaf) -> Leaf:
        shape = np.shape(leaf)
        if not shape or shape[0] % count:
            raise ValueError(
                f"Batch leaf {trees.spell(path)} has shape {shape}, which does not divide "
                f"between {count} workers. Make its first axis a multiple of {count}, "
                "by dropping or padding the last batch; use replicate for a shared value."
            )
        return leaf.reshape(count, shape[0] // count, *shape[1:])

    return trees.map_with_path(stacked, batch)


def _check_arrays(action: str, tree: Tree) -> None:
    for path, leaf in trees.by_path(tree).items():
        if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)):
            raise TypeError(
                f"Cannot {action} leaf {trees.spell(path)}, a {type(leaf).__name__}. Pass only "
                "arrays and numbers; split a model first, with eqx.partition or nnx.split."
            )
