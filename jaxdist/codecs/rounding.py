"""Block-wise quantization."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.base import arguments
from jaxdist.base.trees import Tree
from jaxdist.codecs import bits
from jaxdist.codecs.base import Codec

BLOCK = 256


@dataclasses.dataclass(frozen=True)
class Quantize(Codec):
    width: int
    block = BLOCK

    @property
    def _top(self) -> int:
        """Codes 0 to 2·top stand for −1 to 1 times the block's largest magnitude."""
        return 2 ** (self.width - 1) - 1

    def encode(self, values: jax.Array, state: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        maxima = bits.block_maxima(values, BLOCK)
        scales = _for_each_entry(_as_floats(maxima), values.size)
        levels = jnp.round(values * (1 / jnp.where(scales > 0, scales, 1)) * self._top)
        return (bits.pack((levels + self._top).astype(jnp.int32), self.width), maxima), state

    def decode(self, message: Tree, size: int) -> jax.Array:
        words, maxima = message
        levels = bits.unpack(words, self.width, size).astype(jnp.int32) - self._top
        steps = _as_floats(maxima) * (1 / self._top)
        return levels.astype(jnp.float32) * _for_each_entry(steps, size)


def _as_floats(patterns: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(patterns, jnp.float32)


def _for_each_entry(per_block: jax.Array, size: int) -> jax.Array:
    """Padding the entries to whole blocks instead would keep loops from being vectorised."""
    return jnp.repeat(per_block, BLOCK)[:size]


def quantize(bits: int) -> Codec:
    """Rounds each entry to a few bits, relative to the largest in its block of 256.

    Args:
        bits: 8, 4 or 2, which save 3.9×, 7.8× and 15×.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> codec, grads = jaxdist.codecs.quantize(2), jnp.array([1.0, 3.0, -4.0])
        >>> tx = jaxdist.synchronous(optax.identity(), codec=codec, axis_name=None)
        >>> sent, state = tx.update(grads, tx.init(grads))
        >>> sent.tolist(), state.feedback[0].residual.tolist()
        ([0.0, 4.0, -4.0], [1.0, -1.0, 0.0])
    """
    if arguments.whole_number("bits", bits) not in (8, 4, 2):
        raise ValueError(f"bits must be 8, 4 or 2, but got {bits!r}. For 16, use cast.")
    return Quantize(int(bits))
