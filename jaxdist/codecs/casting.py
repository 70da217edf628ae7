"""Half-precision messages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.codecs.base import Codec
from jaxdist.trees import Tree


@dataclasses.dataclass(frozen=True)
class Cast(Codec):
    dtype: Any
    block = 1

    def encode(self, values: jax.Array, state: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        most = float(jnp.finfo(self.dtype).max)  # the excess waits in the residual
        # As integers, or XLA would cancel the cast against the one that finds the residual.
        halves = jnp.clip(values, -most, most).astype(self.dtype)
        return lax.bitcast_convert_type(halves, jnp.uint16), state

    def decode(self, message: Tree, size: int) -> jax.Array:
        return lax.bitcast_convert_type(message, self.dtype).astype(jnp.float32)


def cast(dtype: Any) -> Codec:
    """Sends 16-bit floats, and sums them in float32.

    Args:
        dtype: `jnp.bfloat16` or `jnp.float16`, or its name.
    """
    for half in (jnp.bfloat16, jnp.float16):
        if dtype in (half, half.dtype.name):
            return Cast(half.dtype)
    raise ValueError(
        f"cast takes bfloat16 or float16, but got dtype={dtype!r}. For fewer bits, use quantize."
    )
