"""How a tree's leaves are named and typed in a checkpoint."""

import re
from typing import NamedTuple

import jax
import numpy as np

from jaxdist.base import meshes, trees
from jaxdist.base.trees import Leaf, Tree
from jaxdist.state import without_axes

_FORMAT_1_TAG = re.compile(r"(tag/jaxdist:[^:/]*):[^/]*$")
_BASIS = re.compile(r"(^|/)feedback/\d+/codec/\d+$")


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return str(tuple(self))


def by_name(tree: Tree, version: int) -> dict[str, Leaf]:
    """The leaves, named as that format names them. State opens under any axis names."""
    if version == 1:
        names = [_FORMAT_1_TAG.sub(r"\1", trees.spell(p)) for p in trees.paths_without_value(tree)]
    else:
        names = [trees.spell(without_axes(path)) for path in trees.paths(tree)]
    leaves = dict(zip(names, jax.tree.leaves(tree), strict=True))
    if len(leaves) < len(names):
        raise ValueError("Two leaves have the same path when joined by '/'. Rename one of them.")
    for name, leaf in leaves.items():
        is_array = hasattr(leaf, "dtype") or isinstance(leaf, int | float)
        if not is_array or trees.dtype_of(leaf) == "O":
            raise TypeError(
                f"Leaf {name} is a {type(leaf).__name__}. Save only arrays and numbers."
            )
    return leaves


def with_stored_bases(like: Tree, saved: dict[str, Type], version: int) -> Tree:
    """`like`, for `power_sgd` bases that were stored with only a leaf's last axis as columns."""

    def as_stored(name: str, leaf: Leaf) -> Leaf:
        if not _BASIS.search(name) or saved.get(name) == type_of(leaf):
            return leaf
        owner = name[: name.rindex("feedback/")]
        stacked = len(saved[f"{owner}step"].shape) if f"{owner}step" in saved else 0
        shape = np.shape(leaf)
        if len(shape) < stacked + 3:
            return leaf
        if name not in saved:  # it went whole
            return None
        shape = (*shape[:stacked], *shape[-2:])
        sharding = meshes.named_sharding(leaf)
        sharding = sharding and sharding.update(spec=jax.P(*sharding.spec[:stacked]))
        return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

    pairs = by_name(like, version).items()
    return jax.tree.unflatten(jax.tree.structure(like), [as_stored(*pair) for pair in pairs])


def type_of(leaf: Leaf) -> Type:
    return Type(tuple(np.shape(leaf)), str(trees.dtype_of(leaf)))


def storable(leaf: Leaf) -> jax.Array | np.ndarray:
    if trees.is_key(leaf):
        leaf = jax.random.key_data(leaf)
    # With several processes, Orbax takes process 0's NumPy arrays but refuses its JAX ones.
    if isinstance(leaf, jax.Array) and (jax.process_count() == 1 or not leaf.is_fully_addressable):
        return leaf
    return np.asarray(leaf, trees.dtype_of(leaf))


def placement(name: str, like: Leaf) -> jax.sharding.Sharding | None:
    """Where to restore a leaf to. It is checked here, or Orbax's error would pass for damage."""
    sharding = getattr(like, "sharding", None)
    if isinstance(sharding, jax.NamedSharding) and not isinstance(sharding.mesh, jax.sharding.Mesh):
        mesh = jax.sharding.get_mesh()  # eval_shape names only a mesh's form
        sharding = None if mesh.empty else jax.NamedSharding(mesh, sharding.spec)
    try:
        if sharding:
            sharding.shard_shape(np.shape(like))
    except Exception as error:
        raise ValueError(f"Leaf {name} of like cannot have its sharding: {error}") from error
    return sharding


def restored(stored: Leaf | None, like: Leaf, sharding: jax.sharding.Sharding | None) -> Leaf:
    """The inverse of `storable`. An empty array is not stored at all."""
    if stored is None:
        empty = np.zeros(np.shape(like), trees.dtype_of(like))
        return jax.device_put(empty, sharding) if sharding else empty
    return jax.random.wrap_key_data(stored, dtype=like.dtype) if trees.is_key(like) else stored
