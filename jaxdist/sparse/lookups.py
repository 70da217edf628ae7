"""Reading a gather or a slice of a table as: fetch these rows, then finish on the rows alone."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxdist.base.trees import Leaf

_Mode = lax.GatherScatterMode


class Lookup(NamedTuple):
    """`indices` out of range are read clamped and get no gradient, as in JAX."""

    indices: jax.Array
    finish: Callable[[jax.Array], jax.Array]


def as_lookup(eqn: JaxprEqn, operands: Sequence[Leaf]) -> Lookup | None:
    """Reads an equation whose first input is a table; None if it needs the table whole."""
    reader = _READERS.get(eqn.primitive.name)
    table: Leaf = eqn.invars[0].aval
    return reader(eqn, table.shape, *operands) if reader else None


def _gather(eqn: JaxprEqn, shape: tuple[int, ...], starts: jax.Array) -> Lookup | None:
    dims, sizes, mode = (eqn.params[name] for name in ("dimension_numbers", "slice_sizes", "mode"))
    if 0 not in dims.start_index_map or sizes[0] != 1 or dims.operand_batching_dims:
        return None
    column, length = dims.start_index_map.index(0), shape[0]
    starts = starts.astype(jnp.int32) if starts.dtype.itemsize < 4 else starts
    indices = jnp.minimum(starts[..., column], length).reshape(-1).astype(jnp.int32)
    if mode == _Mode.CLIP:
        indices = jnp.clip(indices, 0, length - 1)
    out: Leaf = eqn.outvars[0].aval
    rows_come_last = dims.offset_dims == tuple(range(starts.ndim - 1, out.ndim))
    fills = mode == _Mode.FILL_OR_DROP

    def finish(rows: jax.Array) -> jax.Array:
        real = (indices >= 0) & (indices < length) if fills else jnp.ones(indices.shape, bool)
        if rows_come_last and sizes[1:] == shape[1:] and (starts.shape[-1] == 1 or not fills):
            real = real.reshape(real.shape + (1,) * (rows.ndim - 1))
            rows = jnp.where(real, rows, eqn.params["fill_value"]) if fills else rows
            return rows.astype(out.dtype).reshape(out.shape)
        places = jnp.where(real, jnp.arange(indices.size), indices.size).astype(starts.dtype)
        within = starts.at[..., column].set(places.reshape(starts.shape[:-1]))
        return lax.gather(rows, within, dims, sizes, mode=mode, fill_value=eqn.params["fill_value"])

    return Lookup(indices, finish)


def _dynamic_slice(eqn: JaxprEqn, shape: tuple[int, ...], *starts: Leaf) -> Lookup | None:
    sizes = eqn.params["slice_sizes"]
    if sizes[0] == shape[0] > 1:
        return None
    first = jnp.clip(jnp.asarray(starts[0]).astype(int), 0, shape[0] - sizes[0]).astype(jnp.int32)
    within = (jnp.zeros_like(starts[0]), *starts[1:])
    return Lookup(
        first + jnp.arange(sizes[0], dtype=jnp.int32),
        lambda rows: lax.dynamic_slice(rows, within, sizes, allow_negative_indices=False),
    )


def _slice(eqn: JaxprEqn, shape: tuple[int, ...], *_: Leaf) -> Lookup | None:
    strides = eqn.params["strides"] or (1,) * len(shape)
    spans = list(map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], strides))
    taken = range(shape[0])[spans[0]]
    if len(taken) == shape[0] > 1:
        return None
    indices = jnp.arange(taken.start, taken.stop, taken.step, dtype=jnp.int32)
    return Lookup(indices, lambda rows: rows[(slice(None), *spans[1:])])


_READERS: dict[str, Callable[..., Lookup | None]] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "slice": _slice,
}
