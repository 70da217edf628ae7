"""Keeping a matrix's unused rows still, under a format that has no zero."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxdist.base.trees import Tree
from jaxdist.codecs.base import Codec

_SHORTEST_ROW = 16  # entries; only a leaf's first axis makes shorter ones


class ByRows(Codec):
    """A codec without state, whose messages say which rows of a matrix they have."""

    def encode_rows(self, values: jax.Array, awake: jax.Array | None) -> Tree:
        """The message for the rows of flat `values` that are `awake`; None stands for all."""
        raise NotImplementedError

    def encode(self, values: jax.Array, state: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        return self.encode_rows(values, None), state


def row_count(codec: Codec, shape: tuple[int, ...]) -> int:
    """0 if such a leaf is encoded without regard to rows."""
    if len(shape) < 2 or not isinstance(codec, ByRows):
        return 0
    axes = max(n for n in range(1, len(shape)) if n == 1 or math.prod(shape[n:]) >= _SHORTEST_ROW)
    return math.prod(shape[:axes])


def awake(residual: jax.Array, given: jax.Array, rows: int) -> jax.Array:
    """A row that was given nothing rests, unless it owes more than any other row was given."""
    # On CPU this is one kernel, where two `max` would each need a copy of their input.
    sizes = [lax.bitcast_convert_type(jnp.abs(x).astype("f4"), "i4") for x in (residual, given)]
    both = [x.reshape(rows, -1) for x in sizes]
    owed, new = lax.reduce(both, [np.int32(0)] * 2, lambda a, b: jax.tree.map(lax.max, a, b), [1])
    return (new > 0) | (owed > new.max())
