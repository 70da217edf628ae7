"""Messages of signs, with one or two magnitudes for each block."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxdist.base import arguments
from jaxdist.base.trees import Tree
from jaxdist.codecs import bits
from jaxdist.codecs.base import Codec
from jaxdist.codecs.resting import ByRows

BLOCK = 256


def to_codes(blocks: jax.Array, counted: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """A code for each entry, and `width` magnitudes for each block, from its `counted` entries.

    A code's low bit is the sign, and its high bit picks the larger magnitude.
    """
    sizes, codes = jnp.abs(blocks), (blocks < 0).astype(jnp.uint32)
    mean = _mean(sizes, counted)
    if width == 1:
        return codes, mean
    is_large = sizes > mean
    both = [_mean(sizes, counted & ~is_large), _mean(sizes, counted & is_large)]
    return codes + 2 * is_large.astype(jnp.uint32), jnp.concatenate(both, 1)


def from_codes(codes: jax.Array, magnitudes: jax.Array) -> jax.Array:
    sizes = jnp.where(codes > 1, magnitudes[:, -1:], magnitudes[:, :1])
    return jnp.where(codes & 1, -sizes, sizes)


def _mean(sizes: jax.Array, counted: jax.Array) -> jax.Array:
    unit = 2.0 ** -(sizes.shape[1] - 1).bit_length()  # so that the sum cannot overflow
    total = jnp.where(counted, sizes * unit, 0).sum(1, keepdims=True)
    count = counted.sum(1, keepdims=True, dtype=jnp.int32)
    return total / (jnp.maximum(count, 1).astype(jnp.float32) * unit)


@dataclasses.dataclass(frozen=True)
class Signs(ByRows):
    width: int
    block = BLOCK

    def encode_rows(self, values: jax.Array, awake: jax.Array | None) -> Tree:
        counted = bits.rows(_for_each_entry(awake, values.size), BLOCK)
        codes, magnitudes = to_codes(bits.rows(values, BLOCK), counted, self.width)
        return bits.pack(codes.ravel()[: values.size], self.width), magnitudes, awake

    def decode(self, message: Tree, size: int) -> jax.Array:
        words, magnitudes, awake = message
        codes = bits.rows(bits.unpack(words, self.width, size), BLOCK)
        values = from_codes(codes, magnitudes).ravel()[:size]
        return jnp.where(_for_each_entry(awake, size), values, 0)

    def for_answers(self) -> Codec:
        return Signs(2)


def _for_each_entry(awake: jax.Array | None, size: int) -> jax.Array:
    return jnp.ones(size, bool) if awake is None else jnp.repeat(awake, size // len(awake))


def checked_width(bits: int) -> int:
    if arguments.whole_number("bits", bits) not in (1, 2):
        raise ValueError(f"bits must be 1 or 2, but got {bits!r}. For 4 or 8, use quantize.")
    return int(bits)


def signs(bits: int) -> Codec:
    """Sends each entry's sign, with magnitudes for each block of 256.

        1 bit:    sign(v) · the block's mean |v|
        2 bits:   sign(v) · the mean of those |v| that lie on its side of the block's mean

    A matrix also has a bit for each row, and a row that was not moved stays exactly where it is.
    Such rows have no part in the means.

    Args:
        bits: 1 or 2, which save 28× and 14×.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> codec, grads = jaxdist.codecs.signs(1), jnp.array([[1.0, -3.0], [0.0, 0.0]])
        >>> tx = jaxdist.synchronous(optax.identity(), codec=codec, axis_name=None)
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [[2.0, -2.0], [0.0, 0.0]]

    References:
        Karimireddy, Rebjock, Stich and Jaggi, Error Feedback Fixes SignSGD and other Gradient
        Compression Schemes, 2019.
    """
    return Signs(checked_width(bits))
