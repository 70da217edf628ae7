"""Putting state and batches on the workers' devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import abstract, meshes, processes, trees
from jaxdist.base.trees import Leaf, Path, Tree
from jaxdist.state import find_states
from jaxdist.workers.layout import Layout
from jaxdist.workers.model_specs import model_specs


def replicate(layout: Layout, tree: Tree, specs: Tree | None) -> Tree:
    _check_arrays("replicate", tree)
    states = find_states(tree)
    if any(state.stacked for state in states):
        raise ValueError("This state is already stacked over workers. Replicate it only once.")
    specs = model_specs(tree, specs, layout)
    shapes = abstract.shapes(lambda tree: trees.keep_dtypes(tree, tree), tree)
    pairs = zip(trees.by_path(shapes).items(), jax.tree.leaves(specs), strict=True)
    layout.seen.update(
        {(path, x.shape): meshes.fitted(spec, x.shape, layout.mesh) for (path, x), spec in pairs}
    )
    if abstract.is_abstract(tree):
        return jax.tree.map(functools.partial(_described, layout), shapes, specs)

    def stack(path: Path, leaf: jax.Array) -> jax.Array:
        if trees.is_key(leaf) and not any(state.holds(path, "shared") for state in states):
            return jax.vmap(functools.partial(trees.fold_in, leaf))(jnp.arange(layout.size))
        return jnp.broadcast_to(leaf, (layout.size, *leaf.shape))

    def stack_all(tree: Tree) -> Tree:
        return trees.map_with_path(stack, trees.keep_dtypes(tree, tree))

    shardings = jax.tree.map(lambda spec: NamedSharding(layout.mesh, spec), specs)
    if layout.mesh.is_multi_process:
        with meshes.no_context():
            tree = jax.tree.map(processes.put_everywhere, processes.from_first(tree), shardings)
    with jax.set_mesh(layout.mesh):
        tree = jax.device_put(tree, shardings)
        return jax.jit(stack_all, out_shardings=jax.tree.map(layout.stacked, specs))(tree)


def _described(layout: Layout, leaf: Leaf, spec: P) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        (layout.size, *leaf.shape), leaf.dtype, sharding=layout.stacked(spec)
    )


def place(layout: Layout, stacked: Tree, specs: Tree | None) -> Tree:
    """Each process has the whole of its own workers' arrays."""
    shardings: Tree = layout.stacked(P())
    if specs is not None:
        own = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x)[1:], "f4"), stacked)
        shardings = jax.tree.map(layout.stacked, model_specs(own, specs, layout))
    if meshes.is_traced(stacked) and meshes.traced_mesh(stacked).explicit_axes:
        shardings = jax.tree.broadcast(shardings, stacked)
        return jax.tree.map(lambda x, s: meshes.typed_as(x, s.spec), stacked, shardings)
    if not layout.mesh.is_multi_process:
        return jax.device_put(stacked, shardings)
    stacked = jax.device_get(stacked)
    shapes = jax.tree.map(lambda x: (layout.size, *np.shape(x)[1:]), stacked)
    return jax.tree.map(
        jax.make_array_from_process_local_data,
        jax.tree.broadcast(shardings, stacked),
        stacked,
        shapes,
    )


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
