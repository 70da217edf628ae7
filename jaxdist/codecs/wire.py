"""A codec applied to a whole tree, with one packed buffer as the message."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdist import trees
from jaxdist.codecs import bits, feedback
from jaxdist.codecs.base import Codec
from jaxdist.codecs.feedback import Feedback, filled_leaves, with_filled_leaves
from jaxdist.trees import Tree


def init(codec: Codec, like: Tree) -> Feedback:
    states = [codec.init(jnp.size(leaf)) for leaf in filled_leaves(like)]
    state = feedback.with_figures(feedback.start(like, states), codec.report)
    clips = any(codec.residual_limit(leaf_state) is not None for leaf_state in states)
    return state._replace(clipped_norm=jnp.zeros((), jnp.float32) if clips else None)


def key_for(step: ArrayLike, worker: ArrayLike) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(0), step), worker)


def encode(codec: Codec, tree: Tree, state: Feedback, key: jax.Array) -> tuple[jax.Array, Feedback]:
    """Returns uint32 words: a flag for non-finite input, then each leaf's message."""

    @jax.jit  # traced once for each leaf size
    def encode_leaf(values: jax.Array, old: Tree, key: jax.Array) -> tuple[Tree, Tree, jax.Array]:
        message, new = codec.encode(values.astype(jnp.float32), old, key)
        return message, trees.keep_dtypes(new, old), codec.add_to(values, message, -1)

    pending, spoiled = feedback.put_in(state, tree)
    leaves = zip(pending, state.codec, jax.random.split(key, len(pending)), strict=True)
    results = [encode_leaf(values.reshape(-1), old, key) for values, old, key in leaves]
    messages, states, unsent = zip(*results, strict=True) if results else ((), (), ())
    state = feedback.keep(state, unsent, [codec.residual_limit(new) for new in states])
    state = feedback.with_figures(state._replace(codec=states), codec.report)
    return bits.to_words((spoiled, messages)), state


def add_decoded(codec: Codec, total: Tree, words: jax.Array) -> Tree:
    """Adds one message to `total`, whatever its flag says."""
    leaves = filled_leaves(total)
    shapes = {size: message_shape(codec, size) for size in {leaf.size for leaf in leaves}}
    messages = bits.from_words(words[1:], [shapes[leaf.size] for leaf in leaves])
    pairs = zip(leaves, messages, strict=True)
    return with_filled_leaves(total, [codec.add_to(x.reshape(-1), m, 1) for x, m in pairs])


def decode(codec: Codec, words: jax.Array, like: Tree) -> Tree:
    return feedback.spoil(add_decoded(codec, trees.wide_zeros(like), words), words[0] != 0)


def message_shape(codec: Codec, size: int) -> Tree:
    def message() -> Tree:
        return codec.encode(jnp.zeros(size, jnp.float32), codec.init(size), jax.random.key(0))[0]

    return jax.eval_shape(message)


def word_count(codec: Codec, sizes: list[int]) -> int:
    """The length of the message for leaves of these sizes."""
    shapes = {size: message_shape(codec, size) for size in set(sizes)}
    return jax.eval_shape(bits.to_words, (False, [shapes[size] for size in sizes])).size
