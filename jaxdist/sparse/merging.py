"""Adding up rows that share an index, within one worker and between workers."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.base import trees
from jaxdist.base.collectives import Group
from jaxdist.base.trees import Tree
from jaxdist.kernel import shortcuts
from jaxdist.sparse.rows import RowSparse, at_rows, is_deferred

_GOLDEN = 0x9E3779B1  # 2³² / φ, for multiplicative hashing


def merge_duplicates(sparse: RowSparse) -> tuple[jax.Array, jax.Array]:
    """Distinct indices with their summed rows. The other places hold padding and zeros."""
    indices, rows = sparse.flat()
    if not indices.size:
        return indices, rows
    indices, sums = shortcuts.merge(_merge, indices, trees.widen(rows), padding=sparse.num_rows)
    return indices, sums.astype(rows.dtype)


def _merge(indices: jax.Array, rows: jax.Array, *, padding: int) -> list[jax.Array]:
    # Hashing is ten times faster than a sort on a CPU, and up to twice as slow on a GPU.
    first = lax.platform_dependent(indices, cpu=_first_by_hashing, default=_first_by_sorting)
    sums = at_rows(jnp.zeros_like(rows), jnp.where(indices < padding, first, indices.size)).add(
        rows
    )
    return [jnp.where(first == jnp.arange(indices.size), indices, padding), sums]


def _first_by_sorting(indices: jax.Array) -> jax.Array:
    """Where each value first appears."""
    places = jnp.arange(indices.size, dtype=jnp.int32)
    values, order = lax.sort_key_val(indices, places, is_stable=True)
    starts = lax.cummax(jnp.where(values != jnp.roll(values, 1), places, 0))
    return at_rows(jnp.zeros_like(indices), order).set(at_rows(order, starts).get())


def _first_by_hashing(indices: jax.Array) -> jax.Array:
    size, places = indices.size, jnp.arange(indices.size, dtype=jnp.int32)
    bits = min(31, (8 * size - 1).bit_length())

    def claim(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # The earliest claim on a slot wins it; values that collided try again under another hash.
        first, hashes = carry
        hashes = (hashes + 1) * jnp.uint32(_GOLDEN)
        slots = jnp.where(first < 0, (hashes >> (32 - bits)).astype(jnp.int32), 2**bits - 1)
        claims = jnp.where(first < 0, places, size - 1)
        winners = at_rows(jnp.full(2**bits, size - 1, jnp.int32).at[slots].min(claims), slots).get()
        found = (first < 0) & (at_rows(indices, winners).get() == indices)
        return jnp.where(found, winners, first), hashes

    start = (jnp.full_like(indices, -1), indices.astype(jnp.uint32))
    return lax.while_loop(lambda carry: (carry[0] < 0).any(), claim, start)[0]


def sum_over(group: Group, tree: Tree) -> Tree:
    """The workers' sum, in float32 at least. Tables stay sparse."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_deferred)
    dense = iter(group.sum([trees.widen(leaf) for leaf in leaves if not is_deferred(leaf)]))
    sums = [_sum_rows(group, trees.widen(x)) if is_deferred(x) else next(dense) for x in leaves]
    return jax.tree.unflatten(structure, sums)


def _sum_rows(group: Group, sparse: RowSparse) -> RowSparse:
    if not isinstance(sparse, RowSparse):
        raise ValueError(
            "A periodic method's update of a table cannot be exchanged by rows. Put the periodic "
            "method outermost, or use dense gradients."
        )
    indices, rows = sparse.flat()
    length, row_bytes = sparse.num_rows, math.prod(rows.shape[1:]) * rows.dtype.itemsize
    if group.size * indices.size * (row_bytes + 4) <= length * (row_bytes + 1):
        return RowSparse(group.gather(indices), group.gather(rows), length)
    # So many rows cost more than the table itself, with a byte a row to say which were touched.
    touched = group.max(at_rows(jnp.zeros(length, jnp.uint8), indices).set(jnp.uint8(1)))
    indices = jnp.where(touched > 0, jnp.arange(length), length)
    return RowSparse(indices, group.sum(sparse.to_dense()), length)
