"""A codec applied to a whole tree, with one packed buffer as the message."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxdist.base import trees, varying
from jaxdist.base.trees import Leaf, Tree
from jaxdist.codecs import bits, feedback
from jaxdist.codecs.base import Codec
from jaxdist.codecs.feedback import Feedback, filled_leaves, with_filled_leaves

_MAX_STACKED = 2**18  # entries; past this, stacking costs more than compiling


def init(codec: Codec, like: Tree) -> Feedback:
    states = [codec.init(jnp.size(leaf)) for leaf in filled_leaves(like)]
    state = feedback.with_figures(feedback.start(like, states), codec.report)
    clips = any(codec.residual_limit(leaf_state) is not None for leaf_state in states)
    return state._replace(clipped_norm=jnp.zeros((), jnp.float32) if clips else None)


def key_for(step: ArrayLike, worker: ArrayLike) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(0), step), worker)


class _Bundles:
    """Small leaves of one size are stacked, so that a codec is compiled once for all of them."""

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        alike = collections.defaultdict(list)
        for i, leaf in enumerate(leaves):
            alike[leaf.size if leaf.size <= _MAX_STACKED else -i, leaf.dtype].append(i)
        self.members = list(alike.values())
        self._sizes = [leaves[members[0]].size for members in self.members]

    def stack(self, per_leaf: Sequence[Tree]) -> list[Tree]:
        def stacked(*arrays: jax.Array) -> jax.Array:
            return jnp.stack(arrays) if len(arrays) > 1 else arrays[0]

        return [jax.tree.map(stacked, *(per_leaf[i] for i in members)) for members in self.members]

    def unstack(self, bundles: Sequence[Tree]) -> list[Tree]:
        per_leaf = {
            i: jax.tree.map(operator.itemgetter(n), bundle) if len(members) > 1 else bundle
            for members, bundle in zip(self.members, bundles, strict=True)
            for n, i in enumerate(members)
        }
        return [per_leaf[i] for i in range(len(per_leaf))]

    def map(self, fn: Callable[[Tree], Tree], bundles: Sequence[Tree]) -> list[Tree]:
        pairs = zip(self.members, bundles, strict=True)
        return [
            lax.map(fn, bundle) if len(members) > 1 else fn(bundle) for members, bundle in pairs
        ]

    def message_shapes(self, codec: Codec) -> list[Tree]:
        def message(size: int) -> Tree:
            return codec.encode(jnp.zeros(size, jnp.float32), codec.init(size), jax.random.key(0))[
                0
            ]

        shapes = {
            size: jax.eval_shape(functools.partial(message, size)) for size in set(self._sizes)
        }
        per_leaf = {
            i: shapes[size]
            for members, size in zip(self.members, self._sizes, strict=True)
            for i in members
        }
        return jax.eval_shape(self.stack, per_leaf)


def encode(codec: Codec, tree: Tree, state: Feedback, key: jax.Array) -> tuple[jax.Array, Feedback]:
    """Returns uint32 words: a flag for non-finite input, then the leaves' messages."""

    @jax.jit  # traced once for each size
    def encode_leaf(leaf: tuple[jax.Array, Tree, jax.Array]) -> tuple[Tree, Tree]:
        values, old, number = leaf
        message, new = codec.encode(
            values.astype(jnp.float32), old, jax.random.fold_in(key, number)
        )
        return message, (trees.keep_dtypes(new, old), codec.add_to(values, message, -1))

    pending, spoiled = feedback.put_in(state, tree)
    bundles = _Bundles(pending)
    leaves = [(x.reshape(-1), state.codec[i], jnp.int32(i)) for i, x in enumerate(pending)]
    results = bundles.map(encode_leaf, bundles.stack(leaves))
    kept = bundles.unstack([rest for _, rest in results])
    states, unsent = tuple(new for new, _ in kept), [rest for _, rest in kept]
    state = feedback.keep(state, unsent, [codec.residual_limit(new) for new in states])
    state = feedback.with_figures(state._replace(codec=states), codec.report)
    return bits.to_words((spoiled, [message for message, _ in results])), state


def add_decoded(codec: Codec, total: Tree, words: jax.Array) -> Tree:
    """Adds a message, or each row of several, to `total`, whatever their flags say.

    They are decoded one at a time, so that there is only ever one dense tree.
    """
    leaves = [leaf.reshape(-1) for leaf in filled_leaves(total)]
    bundles = _Bundles(leaves)
    shapes = bundles.message_shapes(codec)

    def add(sums: list[jax.Array], words: jax.Array) -> tuple[list[jax.Array], None]:
        pairs = zip(sums, bits.from_words(words[1:], shapes), strict=True)
        return [_add_to(codec, *pair) for pair in pairs], None

    sums = bundles.stack(leaves)
    sums, _ = add(sums, words) if words.ndim == 1 else lax.scan(add, sums, words)
    return with_filled_leaves(total, bundles.unstack(sums))


def _add_to(codec: Codec, total: jax.Array, message: Tree) -> jax.Array:
    if total.ndim > 1:
        return jax.vmap(functools.partial(_add_to, codec))(total, message)
    return codec.add_to(total, message, 1)


def decode(codec: Codec, words: jax.Array, like: Tree) -> Tree:
    """What a message, or the sum of several, stands for; NaN if any is flagged."""
    zeros = varying.vary_with(trees.wide_zeros(like), words)
    return feedback.spoil(add_decoded(codec, zeros, words), words[..., 0].any())


def word_count(codec: Codec, like: Tree) -> int:
    """The length of a message."""
    shapes = _Bundles(filled_leaves(like)).message_shapes(codec)
    return jax.eval_shape(bits.to_words, (False, shapes)).size
