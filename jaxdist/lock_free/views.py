"""Reading and writing host memory from traced code, through the kernel."""

import ctypes
import functools
import math
import weakref
from collections.abc import Sequence

import jax
import numpy as np

from jaxdist.kernel import library
from jaxdist.lock_free.row_step import Reads, Values, Writes

_WHOLE = np.zeros(1, np.int32)


class View:
    """One worker's access to `buffers`, which stay alive until it is closed or collected.

    `read` and `write` thread a token, from `start`, that orders them and counts refused writes.
    """

    def __init__(self, buffers: Sequence[np.ndarray], atomic: bool) -> None:
        kernel = library.load()
        # Not a method: a compiled function that held the view would keep the buffers for good.
        self.read = functools.partial(_read, [(buffer.shape, buffer.dtype) for buffer in buffers])
        # Table 2i is buffer i by rows, and table 2i + 1 is the same as a single row.
        tables = np.array(
            [
                (buffer.ctypes.data, shape[0], math.prod(shape[1:]), buffer.itemsize)
                for buffer in buffers
                for shape in (buffer.shape or (1,), (1, buffer.size))
            ],
            np.int64,
        )
        if not (handle := kernel.jaxdist_open(tables.ctypes.data, len(tables), atomic)):
            raise ValueError("Over 4,096 Hogwild workers are alive. Let go of those that are done.")
        self.start = np.array([handle, 0], np.int32)
        self.close = weakref.finalize(self, _close, kernel, handle, list(buffers))


def _close(kernel: ctypes.CDLL, handle: int, buffers: list[np.ndarray]) -> None:
    kernel.jaxdist_close(handle)


def _ids(indices: Reads) -> np.ndarray:
    return np.array([2 * i + (rows is None) for i, rows in indices.items()], np.int64)


def _read(
    types: list[tuple[tuple[int, ...], np.dtype]], token: jax.Array, reads: Reads
) -> tuple[jax.Array, Values]:
    results = [jax.ShapeDtypeStruct((2,), np.int32)]
    for i, rows in reads.items():
        shape, dtype = types[i]
        results.append(
            jax.ShapeDtypeStruct(shape if rows is None else (rows.size, *shape[1:]), dtype)
        )
    indices = [_WHOLE if rows is None else rows for rows in reads.values()]
    token, *values = jax.ffi.ffi_call("jaxdist_gather", results)(
        token, *indices, tables=_ids(reads)
    )
    return token, dict(zip(reads, values, strict=True))


def write(token: jax.Array, writes: Writes) -> jax.Array:
    writes = dict(sorted(writes.items()))  # parameters come before state
    operands = []
    for rows, values, old in writes.values():
        operands += [_WHOLE if rows is None else rows, values, *([] if old is None else [old])]
    return jax.ffi.ffi_call("jaxdist_scatter", jax.ShapeDtypeStruct((2,), np.int32))(
        token,
        *operands,
        tables=_ids({i: entry.indices for i, entry in writes.items()}),
        first_state=np.int64(sum(entry.old is None for entry in writes.values())),
    )
