"""Finding the marked or the largest entries of a long vector, without a sort or a long scan."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxdist.base import meshes, varying
from jaxdist.base.trees import Count
from jaxdist.codecs import bits

SAMPLE_SIZE = 8192
_CACHED_ENTRIES = 2**16
MAX_ENTRIES = 2**31 - 64  # a signed 32-bit index, with room for padding


def check_indexable(name: str, size: int) -> None:
    if size > MAX_ENTRIES:
        raise ValueError(
            f"{name} sends 32-bit indices, which cannot address a leaf of {size:,} entries. Split "
            "that leaf, or use quantize or cast."
        )


class Marks:
    """The true entries of a mask, ranked by their *place*: 32 · word + bit in the packed mask.

    Of several masks of one size, each is ranked after the one before.
    """

    def __init__(self, *masks: jax.Array) -> None:
        self._size, self._plane = masks[0].size, bits.word_count(masks[0].size, 1)
        self._words = jnp.concatenate([_pack_in_planes(mask) for mask in masks])
        self._through = _cumsum(_popcount(self._words))
        self.count = self._through[-1]

    def rank_of(self, place: jax.Array) -> jax.Array:
        """How many marks come before `place`."""
        word = place // 32
        return self._through[word] - _popcount(self._words[word] >> (place % 32).astype(jnp.uint32))

    def place_of(self, rank: jax.Array) -> jax.Array:
        return self._place_in(jnp.searchsorted(self._through, rank, side="right"), rank)

    def places(self, count: int, gap_at: Count = 0, gap: Count = 0) -> jax.Array:
        """The first `count` marks, leaving out `gap` of them from rank `gap_at` on."""
        slots = jnp.arange(count, dtype=jnp.int32)
        ends = jnp.minimum(self._through, jnp.maximum(gap_at, self._through - gap))
        words_ended = jnp.zeros_like(ends, shape=count).at[ends].add(1, mode="drop")
        return self._place_in(_cumsum(words_ended), slots + jnp.where(slots < gap_at, 0, gap))

    def _place_in(self, word: jax.Array, ranks: jax.Array) -> jax.Array:
        word = jnp.minimum(word.astype(jnp.int32), self._words.size - 1)
        marks = self._words[word]
        from_top = self._through[word] - ranks
        bit = jnp.zeros_like(word)
        for width in (16, 8, 4, 2, 1):  # the highest bit with `from_top` marks at or above it
            higher = bit + width
            bit = jnp.where(_popcount(marks >> higher.astype(jnp.uint32)) >= from_top, higher, bit)
        return word * 32 + bit

    def index_at(self, place: jax.Array) -> jax.Array:
        return place % 32 * self._plane + place // 32 % self._plane

    def all_places(self) -> jax.Array:
        """The place of every entry, marked or not."""
        index = jnp.arange(self._size, dtype=jnp.int32)
        return index % self._plane * 32 + index // self._plane

    def indices(self, count: int) -> jax.Array:
        """`count` marked entries, padded with the mask's size if there are fewer."""
        return jnp.where(
            jnp.arange(count) < self.count, self.index_at(self.places(count)), self._size
        )


def _pack_in_planes(mask: jax.Array) -> jax.Array:
    """Entry `bit * words + w` goes in word w. Stored cursors of `threshold` rely on this order."""
    words = bits.word_count(mask.size, 1)
    planes = (mask[bit * words : (bit + 1) * words].astype(jnp.uint32) for bit in range(32))
    fields = (jnp.pad(plane, (0, words - plane.size)) << bit for bit, plane in enumerate(planes))
    return functools.reduce(jnp.bitwise_or, fields)


def _cumsum(counts: jax.Array) -> jax.Array:
    """XLA makes a dozen kernels of this. At a power of two, other lengths have the same ones."""
    padded = bits.rows(counts, 1 << (counts.size - 1).bit_length())[0]
    return jnp.cumsum(padded, dtype=jnp.int32)[: counts.size]


def _popcount(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)


def _top(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`, for which XLA would gather the workers of a vmap over sharded arrays."""
    if not meshes.is_left_to_compiler(values):
        return lax.top_k(values, k)
    places = jnp.argsort(-values, stable=True)[:k].astype(jnp.int32)
    return values[places], places


def sampled_magnitude(values: jax.Array, rank: int, key: jax.Array) -> jax.Array:
    """The `rank`-th largest magnitude among `SAMPLE_SIZE` random entries, or all if no more."""
    if values.size > SAMPLE_SIZE:
        values = values[jax.random.bits(key, (SAMPLE_SIZE,), jnp.uint32) % values.size]
    return _top(jnp.abs(values), rank)[0].min()


@jax.jit(static_argnums=1)  # traced once, also to find the shape of a message
def largest(values: jax.Array, k: int, key: jax.Array) -> jax.Array:
    """The indices of the `k` largest magnitudes, exactly. A zero's may be `values.size`."""
    size = values.size
    if size <= SAMPLE_SIZE:
        return _top(jnp.abs(values), k)[1]
    # A sample gives a floor that, within four standard deviations, between k and `room` exceed.
    rank = _with_margin(k / size * SAMPLE_SIZE)
    room = math.ceil(_with_margin(rank) / SAMPLE_SIZE * size)
    if room > size / 2:
        return _largest_by_bisection(values, k)
    floor = sampled_magnitude(values, rank, key)
    marks = Marks(jnp.abs(values) > floor)
    candidates = marks.indices(room)
    best = candidates[
        _largest_by_bisection(values.at[candidates].get(mode="fill", fill_value=0), k)
    ]
    misjudged = (marks.count > room) | ((marks.count < k) & (floor > 0))
    return replace_if(misjudged, lambda: _largest_by_bisection(values, k), best)


def largest_in_tiles(values: jax.Array, length: int, k: int, last_k: int) -> jax.Array:
    """The places of each tile's `k` largest magnitudes, and of `last_k` in a last, shorter one.

    The result has a row for each tile. A place that is `length`, or a zero's, comes after the rest.
    """
    whole, rest = divmod(values.size, length)
    count = min(whole, max(1, _CACHED_ENTRIES // length))

    def by_sort(values: jax.Array) -> jax.Array:
        return jax.vmap(lambda row: _top(jnp.abs(row), k)[1])(bits.rows(values, length))

    def in_cache(values: jax.Array) -> jax.Array:
        def fill(i: jax.Array, places: jax.Array) -> jax.Array:
            # The last turn overlaps the one before, so that all leaves share the same kernels.
            first = jnp.minimum(i * count, whole - count)
            rows = lax.dynamic_slice_in_dim(values, first * length, count * length)
            found = jax.vmap(functools.partial(_largest_of_row, k=k))(rows.reshape(count, length))
            return lax.dynamic_update_slice_in_dim(places, found, first, 0)

        places = varying.vary_with(jnp.zeros((whole + bool(rest), k), jnp.int32), values)
        if rest:
            places = places.at[-1].set(by_sort(values[-rest:])[0])
        return lax.fori_loop(0, -(-whole // count), fill, places)

    places = lax.platform_dependent(values, cpu=in_cache, default=by_sort)
    return places.at[-1, last_k:].set(length)


def _largest_of_row(row: jax.Array, k: int) -> jax.Array:
    """Narrows down a level that exactly `k` reach, or else the level of their ties."""
    levels = lax.bitcast_convert_type(jnp.abs(row), jnp.int32)

    def narrow(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        cuts = [low + n * ((high - low + 3) // 4) for n in (1, 2, 3)]
        counts = bits.sums([(levels >= cut).astype(jnp.int32) for cut in cuts], 0)
        for cut, count in zip(cuts, counts, strict=True):
            low = jnp.where(count >= k, jnp.maximum(low, cut), low)
            high = jnp.where(count <= k, jnp.minimum(high, cut), high)
        return low, high

    # Each of k groups has an entry as large as the least of their maxima.
    maxima = levels[: row.size // k * k].reshape(k, -1).max(1)
    start = jnp.maximum(maxima.min(), 1), levels.max() + 1
    low, high = lax.while_loop(lambda bounds: bounds[1] - bounds[0] > 1, narrow, start)
    return Marks(levels >= high, (levels >= low) & (levels < high)).indices(k)


def replace_if(
    predicate: jax.Array, compute: Callable[[], jax.Array], otherwise: jax.Array
) -> jax.Array:
    """A `cond` for a rare, costly branch. As a loop, it is still skipped under `vmap`."""

    def once(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros_like(carry[0]), compute()

    start = varying.vary_with((predicate, otherwise), (predicate, otherwise))
    return lax.while_loop(lambda carry: carry[0], once, start)[1]


def _with_margin(expected: float) -> int:
    return math.ceil(expected + 4 * math.sqrt(expected) + 3)


def _largest_by_bisection(values: jax.Array, k: int) -> jax.Array:
    # Non-negative floats are ordered like their bit patterns.
    levels = lax.bitcast_convert_type(jnp.abs(values), jnp.uint32)

    def try_two_bits(i: jax.Array, level: jax.Array) -> jax.Array:
        unit = jnp.uint32(2**30) >> 2 * i.astype(jnp.uint32)
        counts = bits.sums([(levels >= level + n * unit).astype(jnp.int32) for n in (1, 2, 3)], 0)
        return level + unit * sum((count >= k).astype(jnp.uint32) for count in counts)

    level = lax.fori_loop(0, 16, try_two_bits, jnp.zeros_like(levels, shape=()))
    return Marks(levels > level, levels == level).indices(k)
