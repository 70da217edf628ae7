"""Encoding a leaf that 32-bit indices cannot address, such as a stack of scanned layers."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdist.base.trees import Tree
from jaxdist.codecs import selection
from jaxdist.codecs.base import Codec

_MAX_PIECES = 2**16


@dataclasses.dataclass(frozen=True, repr=False)
class InPieces(Codec):
    """`codec`, run on the fewest equal pieces that are short enough. Their states are merged."""

    codec: Codec

    def __repr__(self) -> str:
        return repr(self.codec)

    @property
    def decay(self) -> float:  # type: ignore[override]
        return self.codec.decay

    def init(self, size: int) -> Tree:
        return self.codec.init(size // _count(size))

    def encode(self, values: jax.Array, state: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        if (count := _count(values.size)) == 1:
            return self.codec.encode(values, state, key)
        pieces = (values.reshape(count, -1), jax.random.split(key, count))
        messages, states = jax.lax.map(lambda x: self.codec.encode(x[0], state, x[1]), pieces)
        return messages, self.merge(states)

    def decode(self, message: Tree, size: int) -> jax.Array:
        return self.add_to(jnp.zeros(size, jnp.float32), message, 1)

    def add_to(self, total: jax.Array, message: Tree, sign: int) -> jax.Array:
        if (count := _count(total.size)) == 1:
            return self.codec.add_to(total, message, sign)
        pieces = (total.reshape(count, -1), message)
        return jax.lax.map(lambda x: self.codec.add_to(x[0], x[1], sign), pieces).reshape(-1)

    def for_answers(self) -> Codec:
        return InPieces(self.codec.for_answers())

    def residual_limit(self, state: Tree) -> jax.Array | None:
        return self.codec.residual_limit(state)

    def merge(self, states: Tree) -> Tree:
        return self.codec.merge(states)

    def report(self, state: Tree) -> Mapping[str, ArrayLike]:
        return self.codec.report(state)


def _count(size: int) -> int:
    """1 if the size has no such divisor, which leaves the codec to refuse it."""
    fewest = max(1, -(-size // selection.MAX_ENTRIES))
    return next((count for count in range(fewest, _MAX_PIECES) if size % count == 0), 1)
