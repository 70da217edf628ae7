"""The largest entries of each tile, as short indices and signs."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxdist.base import arguments
from jaxdist.base.trees import Tree
from jaxdist.codecs import bits, magnitudes, selection
from jaxdist.codecs.base import Codec

_LONGEST_TILE = 2**30  # an index and a code share 32 bits


class _Tiling(NamedTuple):
    """`count` tiles of `length` have `k` slots each, but a last, shorter one has its share."""

    length: int
    count: int  # type: ignore[assignment]
    k: int
    slots: int
    slot_bits: int


@dataclasses.dataclass(frozen=True)
class TileTopK(Codec):
    fraction: float
    tile: int
    width: int
    decay: float

    def init(self, size: int) -> None:
        selection.check_indexable("tile_top_k", size + self.tile)

    @jax.jit(static_argnums=0)  # traced once, also to find the shape of a message
    def encode(self, values: jax.Array, state: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        length, count, k, slots, slot_bits = self._tiling(values.size)
        places = selection.largest_in_tiles(values, length, k, slots - (count - 1) * k)
        chosen = values.at[_indices(places, length)].get(mode="fill", fill_value=0)
        chosen = jnp.where(places < length, chosen, 0)
        codes, sizes = magnitudes.to_codes(chosen.ravel(), chosen.ravel() != 0, k, self.width)
        # An empty slot repeats its tile's first, so that zeros stay zero.
        places = jnp.where(chosen != 0, places, places[:, :1] % length).astype(jnp.uint32)
        fields = (places.ravel() << self.width | codes)[:slots]
        return (bits.pack_densely(fields, slot_bits), sizes), state

    def decode(self, message: Tree, size: int) -> jax.Array:
        return self.add_to(jnp.zeros(size, jnp.float32), message, 1)

    def add_to(self, total: jax.Array, message: Tree, sign: int) -> jax.Array:
        (words, sizes), (length, _, k, slots, slot_bits) = message, self._tiling(total.size)
        fields = bits.rows(bits.unpack_densely(words, slot_bits, slots), k)
        places = (fields >> self.width).astype(jnp.int32)
        is_filled = (places != places[:, :1]).at[:, 0].set(True)
        values = magnitudes.from_codes(fields.ravel() & 2**self.width - 1, sizes, k)
        values = jnp.where(is_filled.ravel(), values, 0)
        indices = _indices(places, length)
        return total.at[indices.ravel()[:slots]].add(sign * values[:slots], mode="drop")

    def for_answers(self) -> Codec:
        return dataclasses.replace(self, width=2, decay=1.0)

    def _tiling(self, size: int) -> _Tiling:
        length = min(self.tile, size)
        count = -(-size // length)
        k, last = (max(1, round(self.fraction * n)) for n in (length, size - (count - 1) * length))
        slot_bits = (length - 1).bit_length() + self.width
        return _Tiling(length, count, k, (count - 1) * k + last, slot_bits)


def _indices(places: jax.Array, length: int) -> jax.Array:
    return places + length * jnp.arange(len(places), dtype=jnp.int32)[:, None]


def tile_top_k(fraction: float, *, tile: int = 4096, bits: int = 2, decay: float = 1.0) -> Codec:
    """Sends the largest entries of each tile, as an index within it and a value like `signs`'.

    An entry takes ⌈log₂ `tile`⌉ + `bits` bits, where `top_k` takes 64, and a tile has `bits`
    magnitudes. An entry that is zero is never sent.

    Args:
        fraction: The share of each tile to send, one entry at least. 1/32 saves 70×.
        tile: How many consecutive entries of a leaf compete.
        bits: 1 or 2, for each value.
        decay: The share of the residual to keep after each message. An entry can wait many
            exchanges, and is stale by then: under outer momentum, take 0.9. `metrics` counts what
            is let go in `clipped_norm`.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> codec, grads = jaxdist.codecs.tile_top_k(0.5, tile=2), jnp.array([1.0, -2, 8, 4])
        >>> tx = jaxdist.synchronous(optax.identity(), codec=codec, axis_name=None)
        >>> tx.update(grads, tx.init(grads))[0].tolist()
        [0.0, -2.0, 8.0, 0.0]

    References:
        Sarfi, Thérien, Lidin and Belilovsky, Communication Efficient LLM Pre-training with
        SparseLoCo, 2025.
    """
    fraction = arguments.number_between("fraction", fraction, 0, 1, closed="]")
    if arguments.whole_number("tile", tile) > _LONGEST_TILE:
        raise ValueError(f"tile must be {_LONGEST_TILE:,} at most, but got {tile}. Try 4096.")
    decay = arguments.number_between("decay", decay, 0, 1, closed="[]")
    return TileTopK(fraction, int(tile), magnitudes.checked_width(bits), decay)
