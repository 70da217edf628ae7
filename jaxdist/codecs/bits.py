"""Packing small integers, and whole messages, into 32-bit words.

Collectives get integers because XLA on CPU widens small floats before it sends them.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.base.trees import Tree


def word_count(size: int, bits: int) -> int:
    return -(-size * bits // 32)


def pad_to(values: jax.Array, size: int) -> jax.Array:
    return jnp.pad(values, (0, size - values.size))


def pack(codes: jax.Array, bits: int) -> jax.Array:
    """Puts entry `plane * words + w` in field `plane` of word w, a layout that vectorises."""
    words = word_count(codes.size, bits)
    planes = (codes[plane * words : (plane + 1) * words] for plane in range(32 // bits))
    fields = (
        pad_to(plane.astype(jnp.uint32), words) << (i * bits) for i, plane in enumerate(planes)
    )
    return functools.reduce(jnp.bitwise_or, fields)


def unpack(words: jax.Array, bits: int, size: int) -> jax.Array:
    shifts = jnp.arange(0, 32, bits, dtype=jnp.uint32)
    return ((words[None] >> shifts[:, None]) & (2**bits - 1)).reshape(-1)[:size]


def to_words(message: Tree) -> jax.Array:
    """Every array of `message`, end to end."""
    return jnp.concatenate([_leaf_to_words(jnp.ravel(leaf)) for leaf in jax.tree.leaves(message)])


def from_words(words: jax.Array, like: Tree) -> Tree:
    leaves, start = [], 0
    for leaf in jax.tree.leaves(like):
        size = math.prod(leaf.shape)
        end = start + word_count(size, _width(leaf.dtype))
        leaves.append(_leaf_from_words(words[start:end], leaf.dtype, size).reshape(leaf.shape))
        start = end
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _width(dtype: jnp.dtype) -> int:
    return 1 if dtype == jnp.bool_ else jax.dtypes.itemsize_bits(dtype)


def _leaf_to_words(leaf: jax.Array) -> jax.Array:
    bits = _width(leaf.dtype)
    if bits >= 32:
        return lax.bitcast_convert_type(leaf, jnp.uint32).reshape(-1)
    return pack(leaf if bits == 1 else lax.bitcast_convert_type(leaf, f"uint{bits}"), bits)


def _leaf_from_words(words: jax.Array, dtype: jnp.dtype, size: int) -> jax.Array:
    bits = _width(dtype)
    if bits >= 32:
        return lax.bitcast_convert_type(words if bits == 32 else words.reshape(size, 2), dtype)
    codes = unpack(words, bits, size)
    return codes != 0 if bits == 1 else lax.bitcast_convert_type(codes.astype(f"uint{bits}"), dtype)
