"""What a codec is."""

from collections.abc import Mapping

import jax
from jax.typing import ArrayLike

from jaxdist.base import trees
from jaxdist.base.trees import Tree


class Codec:
    """A lossy format for one tensor. Subclass it, and define `encode` and `decode`.

    A codec sees each leaf, or each shard of one, as a flat, finite float32 vector of at least one
    entry. jaxdist keeps what a message left out and adds it to the next input, packs messages into
    integers, moves them and counts their bytes. All methods are traced by JAX, so message shapes
    are static.

    Attributes:
        block: Set it if the codec keeps no state, encodes each run of `block` entries on its own,
            and represents a mean as well as it does one worker's values. Workers then sum shards
            instead of gathering whole messages, and traffic stops growing with their number.
        decay: The share of the residual that is kept after each message. The rest is clipped.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> class Mean(jaxdist.codecs.Codec):
        ...     def encode(self, values, state, key):
        ...         return values.mean(), state
        ...
        ...     def decode(self, message, size):
        ...         return jnp.full(size, message)
        >>> tx = jaxdist.synchronous(optax.identity(), codec=Mean(), axis_name=None)
        >>> tx.update(jnp.array([1.0, 3.0]), tx.init(jnp.zeros(2)))[0].tolist()
        [2.0, 2.0]
    """

    block: int | None = None
    decay: float = 1.0

    def init(self, size: int) -> Tree:
        """Returns one worker's state for a leaf of `size` entries."""
        return None

    def encode(self, values: jax.Array, state: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        """Returns a message, which is any tree of arrays, and the new state.

        `key` is new for each worker, step and leaf.
        """
        raise NotImplementedError(f"{type(self).__name__} must define encode.")

    def decode(self, message: Tree, size: int) -> jax.Array:
        """Returns the `size` values that `message` stands for."""
        raise NotImplementedError(f"{type(self).__name__} must define decode.")

    def add_to(self, total: jax.Array, message: Tree, sign: int) -> jax.Array:
        """Adds (`sign` 1) or subtracts (-1) a message. Sparse formats override it to scatter."""
        return total + sign * self.decode(message, total.size).astype(total.dtype)

    def for_answers(self) -> "Codec":
        """Returns the codec for a mean that is sent back: by default, this one.

        It must keep the same kind of state.
        """
        return self

    def residual_limit(self, state: Tree) -> jax.Array | None:
        """Returns the magnitude to clip the residual to after `encode`, or None to keep it all."""
        return None

    def merge(self, states: Tree) -> Tree:
        """Returns one state for a leaf that was encoded in shards, from theirs, which are stacked.

        By default it has the mean of floats, and the first shard's value of anything else.
        """
        return jax.tree.map(trees.consensus, states)

    def report(self, state: Tree) -> Mapping[str, ArrayLike]:
        """Returns scalars for `metrics` about the latest message.

        Floats are averaged over entries. Integers are added up over leaves and steps.
        """
        return {}
