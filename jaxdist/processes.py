"""Reading arrays whose shards may belong to several `jax.distributed` processes."""

from typing import Any

import jax
import numpy as np


def local_part(array: Any) -> np.ndarray:
    """The rows of `array` that this process holds, with zeros for any columns that it does not."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    shards = array.addressable_shards
    spans = [range(*shard.index[0].indices(len(array))) for shard in shards]
    held = sorted({row for span in spans for row in span})
    part = np.zeros((len(held), *array.shape[1:]), array.dtype)
    for shard, span in zip(shards, spans, strict=True):
        first = held.index(span.start)
        part[(slice(first, first + len(span)), *shard.index[1:])] = shard.data
    return part
