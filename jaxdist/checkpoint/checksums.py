"""Checksums that add up over shards, so that any layout gives the same and none is gathered.

An array's is Σ wordₙ · Rⁿ mod 2⁶⁴, over its words of up to 32 bits in row-major order. R is odd,
so a change to one word always shows, and any other damage does with odds of about 2³² to 1.
"""

import concurrent.futures
import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

_R, _MODULUS, _CHUNK = 0x9E3779B97F4A7C15, 2**64, 2**18
_THREADS = 4  # each may hold a copy of one shard


def of_manifest(manifest: Mapping[str, object]) -> str:
    """Every format from 2 on keeps this, so that damage is never taken for a newer format."""
    content = {name: value for name, value in manifest.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def of_arrays(arrays: Sequence[jax.Array | np.ndarray]) -> list[str]:
    """Every process must call it. Of an array that each has its own of, process 0's counts."""
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
        sums = np.array(list(pool.map(_of_own_part, arrays)), np.uint64)
    if jax.process_count() > 1 and len(sums):
        sums = np.array(multihost_utils.process_allgather(sums.view(np.uint32)))
        sums = sums.view(np.uint64).sum(0)
    return [f"{total:016x}" for total in sums.tolist()]


def _of_own_part(array: jax.Array | np.ndarray) -> int:
    return sum(_of_block(*block, array.shape) for block in _own_blocks(array)) % _MODULUS


def _own_blocks(array: jax.Array | np.ndarray) -> Iterator[tuple[np.ndarray, list[int]]]:
    """The blocks that this process answers for, each with its first index."""
    if isinstance(array, np.ndarray):
        if jax.process_index() == 0:
            yield array, [0] * array.ndim
    elif jax.process_index() == 0 or not array.is_fully_addressable:
        for shard in array.addressable_shards:
            if shard.replica_id == 0:
                # An accelerator's array would keep its host copy for as long as it lives.
                data = shard.data if shard.device.platform == "cpu" else shard.data.copy()
                yield np.asarray(data), [span.start or 0 for span in shard.index]


def _of_block(block: np.ndarray, corner: list[int], shape: tuple[int, ...]) -> int:
    if jax.dtypes.itemsize_bits(block.dtype) < 8:  # the unused bits are not stored
        block = block.astype(np.float32)
    if not block.dtype.isnative:
        block = block.astype(block.dtype.newbyteorder("="))
    width = min(4, block.itemsize)
    strides = [math.prod(shape[axis + 1 :]) * block.itemsize // width for axis in range(len(shape))]
    # From the last axis that is cut on, the block's words are consecutive in the array.
    cut = max((axis for axis, size in enumerate(shape) if block.shape[axis] < size), default=0)
    sums = np.ascontiguousarray(block).reshape(*block.shape[:cut], -1).view(f"u{width}")
    for stride in (1, *reversed(strides[:cut])):
        sums = _polynomial(sums, pow(_R, stride, _MODULUS))
    return int(sums) * pow(_R, sum(map(math.prod, zip(corner, strides, strict=True))), _MODULUS)


def _polynomial(words: np.ndarray, ratio: int) -> np.ndarray:
    """Σ words[..., n] · ratioⁿ."""
    powers = np.full(min(words.shape[-1], _CHUNK), ratio, np.uint64)
    powers[0] = 1
    powers, total = powers.cumprod(), np.zeros(words.shape[:-1], np.uint64)
    for start in reversed(range(0, words.shape[-1], _CHUNK)):
        chunk = words[..., start : start + _CHUNK]
        total *= np.uint64(pow(ratio, _CHUNK, _MODULUS))
        total += np.einsum("...n,n", chunk, powers[: chunk.shape[-1]])
    return total
