"""Moving values between the processes of a `jax.distributed` run."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxdist.base import trees
from jaxdist.base.trees import Leaf, Tree

_BROADCAST_BYTES = 2**24


def local_rows(array: jax.Array) -> list[int]:
    spans = (range(len(array))[shard.index[0]] for shard in array.addressable_shards)
    return sorted({row for span in spans for row in span})


def local_part(array: Leaf) -> np.ndarray:
    """The rows of `array` that this process holds, with zeros for any columns that it does not."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    held = local_rows(array)
    part = np.zeros((len(held), *array.shape[1:]), array.dtype)
    for shard in array.addressable_shards:
        first = held.index(shard.index[0].start or 0)
        part[(slice(first, first + len(shard.data)), *shard.index[1:])] = shard.data
    return part


def local_copy(tree: Tree) -> Tree:
    """Makes ordinary arrays of those that every process holds whole."""

    def own(leaf: jax.Array) -> jax.Array:
        shared = (
            isinstance(leaf, jax.Array)
            and not isinstance(leaf, jax.core.Tracer)
            and not leaf.is_fully_addressable
        )
        return leaf.addressable_data(0) if shared and leaf.is_fully_replicated else leaf

    return jax.tree.map(own, tree)


def from_first(tree: Tree) -> Tree:
    """Process 0's value of each leaf that is a process's own. Every process must call it."""
    leaves, structure = jax.tree.flatten(tree)
    own = {
        i: np.asarray(jax.random.key_data(x) if trees.is_key(x) else x, order="C")
        for i, x in enumerate(leaves)
        if getattr(x, "is_fully_addressable", True)
    }
    # As bytes, which keeps every dtype and bit, and in parts, since every device gets each whole.
    raw = np.concatenate(
        [np.zeros(0, np.uint8), *(x.reshape(-1).view(np.uint8) for x in own.values())]
    )
    for part in (
        np.split(raw, range(_BROADCAST_BYTES, len(raw), _BROADCAST_BYTES)) if len(raw) else ()
    ):
        part[:] = multihost_utils.broadcast_one_to_all(part)
    start = 0
    for i, x in own.items():
        value: Leaf = raw[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
        is_key = trees.is_key(leaves[i])
        leaves[i] = jax.random.wrap_key_data(value, dtype=leaves[i].dtype) if is_key else value
        start += x.nbytes
    return jax.tree.unflatten(structure, leaves)


def join_columns(own: np.ndarray, columns: Sequence[int], count: int) -> np.ndarray:
    """A table of `count` columns, of which this process has `columns`. All must call it."""
    if len(columns) == count:
        return own
    table = np.zeros((len(own), count), np.float32)
    table[:, columns] = own
    tables, held = multihost_utils.process_allgather((table, np.isin(np.arange(count), columns)))
    return tables[held.argmax(0), :, np.arange(count)].T


def put_everywhere(leaf: Leaf, sharding: jax.sharding.Sharding) -> jax.Array:
    """Places a value that every process has, without `device_put`'s costly check that it does."""
    if not getattr(leaf, "is_fully_addressable", True):
        return leaf
    if trees.is_key(leaf):
        data = put_everywhere(np.asarray(jax.random.key_data(leaf)), sharding)
        return jax.random.wrap_key_data(data, dtype=leaf.dtype)
    return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])
