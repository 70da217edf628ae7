"""Threshold encoding: an entry travels as a sign, once its residual has reached τ."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.base import arguments
from jaxdist.base.trees import Tree
from jaxdist.codecs import bits, selection
from jaxdist.codecs.base import Codec

_ADAPTATION = 0.966
_HEADROOM = 0.9
_FLOAT32 = np.finfo(np.float32)


class ThresholdState(NamedTuple):
    """The latest message's τ, the entries that reached it and those sent, and where it stopped."""

    quantum: jax.Array
    reached: jax.Array
    density: jax.Array
    overflow: jax.Array
    cursor: jax.Array


@dataclasses.dataclass(frozen=True)
class Threshold(Codec):
    value: float | None
    band: tuple[float, float] | None
    capacity: float
    clip: float | None

    def init(self, size: int) -> ThresholdState:
        selection.check_indexable("threshold", size)
        quantum, reached = jnp.float32(self.value or 0), jnp.int32(-1)
        return ThresholdState(quantum, reached, jnp.float32(0), jnp.int32(0), jnp.int32(0))

    @jax.jit(static_argnums=0)  # traced once, also to find the shape of a message
    def encode(self, values: jax.Array, state: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        size, room = values.size, self._room(values.size)
        quantum = self._adapt(state, size) if self.value else self._calibrate(values, key)
        reached = (jnp.abs(values) >= quantum) & (quantum > 0)
        marks = selection.Marks(reached)

        # A full message ends at the cursor, and the next starts there, so that no entry starves.
        first, count = marks.rank_of(state.cursor), jnp.minimum(marks.count, room)
        wrapped, full = first - marks.count + count, marks.count > room
        next_rank = jnp.where(wrapped < 0, first + count, wrapped)
        cursor = jnp.where(full, marks.place_of(next_rank), state.cursor)
        if self._uses_map(size):
            places = marks.all_places()
            fits = (places >= state.cursor) ^ (places >= cursor) ^ (cursor < state.cursor)
            body = bits.pack(jnp.where(reached & (fits | ~full), 1 + (values < 0), 0), 2)
        else:
            slots = jnp.arange(room, dtype=jnp.int32)
            wrapped = jnp.maximum(wrapped, 0)
            indices = marks.index_at(marks.places(room, wrapped, first - wrapped))
            body = jnp.where(
                slots < count, jnp.where(values[indices] < 0, -1, 1) * (indices + 1), 0
            )
            body = body.astype(jnp.int32)
        state = ThresholdState(quantum, marks.count, count / size, marks.count - count, cursor)
        return (quantum, body), state

    def decode(self, message: Tree, size: int) -> jax.Array:
        return self.add_to(jnp.zeros(size, jnp.float32), message, 1)

    def add_to(self, total: jax.Array, message: Tree, sign: int) -> jax.Array:
        quantum, body = message
        quantum = sign * quantum
        if self._uses_map(total.size):
            codes = bits.unpack(body, 2, total.size)
            return total + jnp.where(codes == 0, 0, jnp.where(codes == 1, quantum, -quantum))
        return total.at[jnp.abs(body) - 1].add(jnp.sign(body) * quantum)  # an empty slot adds 0

    def residual_limit(self, state: Tree) -> jax.Array | None:
        return None if self.clip is None else self.clip * state.quantum

    def merge(self, states: Tree) -> Tree:
        # The fullest shard has come least far, so going on from its cursor starves no entry.
        return (
            super()
            .merge(states)
            ._replace(
                reached=jnp.ceil(states.reached.mean()).astype(jnp.int32),
                overflow=states.overflow.max(),
                cursor=states.cursor[states.overflow.argmax()],
            )
        )

    def report(self, state: Tree) -> dict[str, jax.Array]:
        return {"threshold": state.quantum, "density": state.density, "overflow": state.overflow}

    def _room(self, size: int) -> int:
        return max(1, math.ceil(round(self.capacity * size, 6)))

    def _uses_map(self, size: int) -> bool:
        return bits.word_count(size, 2) < self._room(size)

    def _calibrate(self, values: jax.Array, key: jax.Array) -> jax.Array:
        assert self.band is not None
        rank = round(sum(self.band) / 2 * min(values.size, selection.SAMPLE_SIZE))
        quantile = selection.sampled_magnitude(values, max(1, rank), key)
        return selection.replace_if(quantile == 0, lambda: jnp.abs(values).max(), quantile)

    def _adapt(self, state: ThresholdState, size: int) -> jax.Array:
        if self.band is None:
            return state.quantum
        low, high = (share * size for share in self.band)
        too_few = (state.reached >= 0) & (state.reached < low)
        factor = jnp.where(
            too_few, _ADAPTATION, jnp.where(state.reached > high, 1 / _ADAPTATION, 1)
        )
        return jnp.clip(state.quantum * factor, _FLOAT32.tiny, _FLOAT32.max).astype(jnp.float32)


def threshold(
    value: float | None = None,
    *,
    density: float | tuple[float, float] | None = 0.009,
    capacity: float | None = None,
    clip: float | None = 2.0,
) -> Codec:
    """Sends ±τ for entries whose residual has reached τ, one quantum a step.

    A message is signed indices or a 2-bit map, whichever is smaller at that capacity. Each leaf
    has its own τ. The defaults save 100×.

    Args:
        value: τ to start from; it then moves by a factor of 0.966 a step towards `density`. Leave
            it out to have τ read off a sample of the residual on every step, which needs no
            tuning and follows a changing learning rate.
        density: The share of entries to aim for, or a (low, high) band. None fixes τ at `value`.
        capacity: The share of entries that a message has room for; others wait their turn. The
            default is the top density / 0.9, or everything if `density` is None.
        clip: After sending, the residual is clipped to ±`clip`·τ. That is the one deliberate
            loss, and `metrics` reports it. None keeps everything.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> codec, grads = jaxdist.codecs.threshold(2.0, density=None), jnp.array([1.0, -3.0])
        >>> tx = jaxdist.synchronous(optax.identity(), codec=codec, axis_name=None)
        >>> sent, state = tx.update(grads, tx.init(grads))
        >>> sent.tolist(), state.feedback[0].residual.tolist()
        ([0.0, -2.0], [1.0, -1.0])

    References:
        Strom, Scalable Distributed DNN Training Using Commodity GPU Cloud Computing, 2015.
    """

    def share(name: str, number: float) -> float:
        return arguments.number_between(name, number, 0, 1, closed="]")

    if value is not None:
        value = arguments.number_between("value", value, float(_FLOAT32.tiny), float(_FLOAT32.max))
    elif density is None:
        raise ValueError("threshold with density=None has a fixed τ, so it needs a value.")
    band = None
    if density is not None:
        ends = density if isinstance(density, tuple | list) else (density, density)
        if len(ends) != 2 or share("density", ends[0]) > share("density", ends[1]):
            raise ValueError(
                f"density must be a number or a (low, high) pair, but got {density!r}."
            )
        band = (float(ends[0]), float(ends[1]))
    if capacity is None:
        capacity = 1.0 if band is None else min(1.0, band[1] / _HEADROOM)
    if clip is not None:
        clip = arguments.number_between("clip", clip, 0)
    return Threshold(value, band, share("capacity", capacity), clip)
