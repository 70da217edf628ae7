"""State that is described by `ShapeDtypeStruct`s, and never built."""

import functools
from collections.abc import Callable

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import meshes, trees
from jaxdist.base.trees import Leaf, Path, Tree


def is_abstract(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))


def described(leaf: Leaf) -> jax.ShapeDtypeStruct:
    dtype = trees.dtype_of(leaf) if trees.is_key(leaf) else jax.numpy.result_type(leaf)
    return jax.ShapeDtypeStruct(jax.numpy.shape(leaf), dtype, sharding=meshes.named_sharding(leaf))


def shapes(fn: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """The shapes and dtypes of `fn(tree)`, whatever mesh `tree` and the context have."""
    bare = jax.tree.map(lambda leaf: described(leaf).update(sharding=None), tree)
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return jax.eval_shape(fn, bare)


def spec_like(spec: P, param: tuple[int, ...], leaf: tuple[int, ...], mesh: Tree) -> P:
    """For state of a parameter that has `spec`. It may have axes in front, or only some rows."""
    if len(leaf) < len(param) or leaf[len(leaf) - len(param) :][1:] != param[1:]:
        return P()
    return meshes.fitted(P(*[None] * (len(leaf) - len(param)), *spec), leaf, mesh)


def also_abstract(init: Callable[[Tree], Tree]) -> Callable[[Tree], Tree]:
    """`init`, which for abstract parameters returns abstract state that is sharded like them."""
    return functools.partial(_init, init)


def _init(init: Callable[[Tree], Tree], params: Tree) -> Tree:
    if not is_abstract(params):
        return init(params)
    placed = {path: x for path, x in trees.by_path(params).items() if meshes.named_sharding(x)}

    def sharded(path: Path, leaf: Leaf) -> jax.ShapeDtypeStruct:
        sharding = None
        if placed:
            twin = next(
                (placed[path[n:]] for n in range(len(path) + 1) if path[n:] in placed), None
            )
            mesh = (next(iter(placed.values())) if twin is None else twin).sharding.mesh
            spec = (
                P() if twin is None else spec_like(twin.sharding.spec, twin.shape, leaf.shape, mesh)
            )
            sharding = NamedSharding(mesh, spec)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return trees.map_with_path(sharded, shapes(init, params))
