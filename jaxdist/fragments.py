"""Groups of leaves, or of their rows, that take turns to be exchanged."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.base import meshes
from jaxdist.base.trees import Leaf, Tree
from jaxdist.rule import Rule
from jaxdist.sparse.rows import Replacement

_CUT_ABOVE = 1 / 4  # of a fragment; smaller leaves even the fragments out


class Fragments:
    """Deals the leaves of `like` into at most `count` groups of near-equal size.

    With `split_leaves`, piece i of a large leaf's k is its rows i, i + k, i + 2k..., which stay
    where they are if that axis is sharded. The deal depends only on the leaves' shapes and order,
    and stored state depends on the deal.
    """

    def __init__(self, like: Tree, count: int, split_leaves: bool = False) -> None:
        self._structure: Tree = jax.tree.structure(like)
        self._shapes = [np.shape(leaf) for leaf in jax.tree.leaves(like)]
        sizes, loads = [math.prod(shape) for shape in self._shapes], [0] * count
        self._owners: list[list[int]] = [[] for _ in sizes]  # of each piece of each leaf
        for leaf in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
            large = split_leaves and sizes[leaf] * count > _CUT_ABOVE * sum(sizes)
            length = (self._shapes[leaf] or (1,))[0] if large else 1
            self._owners[leaf] = sorted(range(count), key=loads.__getitem__)[:length]
            for i, owner in enumerate(self._owners[leaf]):
                loads[owner] += sizes[leaf] // length * len(range(i, length, count))
        self.count = max(map(max, self._owners), default=0) + 1

    @classmethod
    def of(cls, rule: Rule, like: Tree) -> "Fragments":
        return cls(like, rule.fragments, rule.split_leaves)

    def part(self, tree: Tree, fragment: int) -> Tree:
        """The fragment's rows of `tree`, with None for the leaves that it has none of."""
        return self._structure.unflatten(
            _piece(owners.index(fragment), len(owners), leaf) if fragment in owners else None
            for owners, leaf in zip(self._owners, self._structure.flatten_up_to(tree), strict=True)
        )

    def paste(self, tree: Tree, part: Tree, fragment: int) -> Tree:
        """`tree` with `part` in its place."""
        columns = zip(self._owners, *map(self._structure.flatten_up_to, (tree, part)), strict=True)
        return self._structure.unflatten(
            _pasted(owners.index(fragment), len(owners), leaf, piece)
            if fragment in owners
            else leaf
            for owners, leaf, piece in columns
        )

    def split(self, tree: Tree) -> list[Tree]:
        return [self.part(tree, fragment) for fragment in range(self.count)]

    def join(self, parts: Sequence[Tree]) -> Tree:
        pieces = [self._structure.flatten_up_to(part) for part in parts]

        def whole(leaf: int, owners: list[int]) -> Leaf:
            if len(owners) == 1:
                return pieces[owners[0]][leaf]
            rows = np.argsort(
                np.argsort(np.arange(self._shapes[leaf][0]) % len(owners), stable=True)
            )
            return jnp.concatenate([pieces[owner][leaf] for owner in owners])[rows]

        return self._structure.unflatten(whole(*entry) for entry in enumerate(self._owners))


def _piece(i: int, k: int, leaf: Leaf) -> Leaf:
    if k == 1:
        return leaf
    if isinstance(leaf, Replacement):
        return Replacement(_piece(i, k, leaf.table))
    shape = (len(range(i, len(leaf), k)), *leaf.shape[1:])
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, leaf.dtype)

    def cut(x: jax.Array) -> jax.Array:
        # The compiler keeps a reshape's sharding, and loses that of a stride.
        return x[i::k] if len(x) % k else x.reshape(-1, k, *shape[1:])[:, i]

    spec = meshes.fitted(meshes.typed_spec(leaf), shape, meshes.traced_mesh(leaf))
    return meshes.on_auto_axes(cut, leaf, out_specs=spec)


def _pasted(i: int, k: int, leaf: Leaf, piece: Leaf) -> Leaf:
    if k == 1:
        return piece
    if isinstance(leaf, Replacement):
        return Replacement(_pasted(i, k, leaf.table, piece.table))

    def paste(x: jax.Array, rows: jax.Array) -> jax.Array:
        if len(x) % k:
            return x.at[i::k].set(rows)
        by_piece = x.reshape(-1, k, *x.shape[1:])
        return jax.lax.dynamic_update_index_in_dim(by_piece, rows, i, 1).reshape(x.shape)

    return meshes.on_auto_axes(
        paste, leaf, piece.astype(leaf.dtype), out_specs=meshes.typed_spec(leaf)
    )
