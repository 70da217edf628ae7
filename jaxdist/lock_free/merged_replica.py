"""Hogwild in pure JAX: train a private copy of the buffers, and merge it now and then."""

import jax
import numpy as np

from jaxdist.base import devices, finite
from jaxdist.base.trees import Leaf
from jaxdist.lock_free.buffers import Buffers
from jaxdist.lock_free.row_step import Memory, Reads, Writes
from jaxdist.sparse.rows import after, at_rows


def _read(buffers: list[jax.Array], reads: Reads) -> tuple[list[jax.Array], dict[int, jax.Array]]:
    return buffers, {
        i: buffers[i] if rows is None else at_rows(buffers[i], rows).get()
        for i, rows in reads.items()
    }


def _write(buffers: list[jax.Array], writes: Writes) -> list[jax.Array]:
    buffers, everything = list(buffers), [entry.values for entry in writes.values()]
    for i, (rows, values, old) in writes.items():
        if rows is None:
            buffers[i] = buffers[i] + values if old is None else values
        else:
            at = at_rows(buffers[i], after(rows, everything))
            buffers[i] = at.add(values) if old is None else at.set(values)
    return buffers


ON_DEVICE = Memory(_read, _write)


def merge_state(now: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """As in the kernel: growth adds up between workers, and any other change overwrites."""
    return np.where((new == old) | ((old >= 0) & (new > old)), now + (new - old), new)


class MergedReplica:
    """A copy of `buffers` on a device: the parameters of `shared`, and then optimizer state."""

    def __init__(self, shared: Buffers, buffers: list[np.ndarray], device: jax.Device) -> None:
        self._parameters, self._lock = len(shared.parameters), shared.lock
        self._buffers, self._device = buffers, device

    def check_out(self) -> list[jax.Array]:
        with self._lock:
            self._base = [buffer.copy() for buffer in self._buffers]
        return devices.to_device(self._base, self._device)

    def merge(self, replica: list[jax.Array]) -> None:
        """Adds what `replica` has changed since `check_out`, or raises and adds nothing."""
        trained = [np.asarray(leaf) for leaf in replica]
        if not all(np.isfinite(leaf).all() for leaf in trained):
            raise finite.non_finite("A worker's replica")
        with self._lock:
            for i, (now, old, new) in enumerate(
                zip(self._buffers, self._base, trained, strict=True)
            ):
                if i < self._parameters:
                    now += new - old
                else:
                    now[...] = merge_state(now, old, new)

    def read(self, reads: Reads) -> dict[int, np.ndarray]:
        """Straight from the shared buffers, for a single step."""
        return {
            i: self._buffers[i].copy()
            if rows is None
            else self._buffers[i].take(rows, 0, mode="clip")
            for i, rows in reads.items()
        }

    def write(self, writes: Writes) -> None:
        """Straight to the shared buffers, or raises and writes nothing."""
        parts = []
        for i, (rows, values, old) in jax.device_get(writes).items():
            real: Leaf = ... if rows is None else rows < len(self._buffers[i])
            if not np.isfinite(values[real]).all():
                raise finite.non_finite("An update")
            parts.append(
                (self._buffers[i], real if rows is None else rows[real], values[real], old, real)
            )
        with self._lock:
            for buffer, where, values, old, real in parts:
                if old is None:
                    np.add.at(buffer, where, values)
                else:
                    buffer[where] = merge_state(buffer[where], old[real], values)
