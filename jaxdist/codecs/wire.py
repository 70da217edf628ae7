"""A codec applied to a whole tree, with one packed buffer as the message."""

import collections
import functools
from collections.abc import Callable, Container, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdist.base import meshes, trees, varying
from jaxdist.base.trees import Leaf, Tree
from jaxdist.codecs import bits, feedback, resting
from jaxdist.codecs.base import Codec
from jaxdist.codecs.feedback import Feedback, filled_leaves, with_filled_leaves

_MAX_BUNDLED = 2**24  # entries; past this, copying a leaf costs more than compiling for it
_MAX_BUNDLED_BLOCKS = 2**13  # the same for a codec of blocks
_MAX_STACKED = 2**18  # entries; past this, a bundle's inputs are not copied all at once


def init(codec: Codec, like: Tree) -> Feedback:
    states = [codec.init(jnp.size(leaf)) for leaf in filled_leaves(like)]
    state = feedback.with_figures(feedback.start(like, states), codec.report)
    clips = codec.decay != 1 or any(
        codec.residual_limit(leaf_state) is not None for leaf_state in states
    )
    return state._replace(clipped_norm=jnp.zeros((), jnp.float32) if clips else None)


def key_for(step: ArrayLike, worker: ArrayLike) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(0), step), worker)


class _Bundles:
    """Leaves of one size go together, so that a codec is compiled once for all of them.

    Whatever belongs to a bundle of several leaves has a leading axis of them.
    """

    def __init__(self, codec: Codec, leaves: Sequence[Leaf]) -> None:
        # A codec of blocks is quick to compile, and so quick to run that a loop's copies show.
        most = _MAX_BUNDLED_BLOCKS if codec.block else _MAX_BUNDLED
        alike, rows = (
            collections.defaultdict(list),
            [resting.row_count(codec, x.shape) for x in leaves],
        )
        for i, leaf in enumerate(leaves):
            alike[leaf.size if leaf.size <= most else -i, leaf.dtype, rows[i]].append(i)
        self.members = list(alike.values())
        self._sample = leaves[:1]
        self._sizes = [leaves[members[0]].size for members in self.members]
        self.rows = [rows[members[0]] for members in self.members]

    def split(self, per_leaf: Sequence[Tree]) -> list[list[Tree]]:
        return [[per_leaf[i] for i in members] for members in self.members]

    def unstack(self, bundles: Sequence[Tree], listed: Container[int] = ()) -> list[Tree]:
        """The bundles at the positions `listed` are lists of their leaves already."""
        per_leaf: dict[int, Tree] = {}
        for n, (members, bundle) in enumerate(zip(self.members, bundles, strict=True)):
            items = bundle if n in listed else _unstack(bundle, len(members))
            per_leaf.update(zip(members, items, strict=True))
        return [per_leaf[i] for i in range(len(per_leaf))]

    def message_shapes(self, codec: Codec) -> list[Tree]:
        def message(size: int, rows: int, count: int) -> Tree:
            awake = jnp.ones(rows, bool) if rows else None
            inputs = jnp.zeros(size, jnp.float32), awake, codec.init(size), jax.random.key(0)
            one, _ = _encoded(codec, *varying.vary_with(inputs, self._sample))  # as `encode` does
            return one if count == 1 else jax.vmap(lambda: one, axis_size=count)()

        kinds = list(zip(self._sizes, self.rows, map(len, self.members), strict=True))
        shapes = {kind: jax.eval_shape(functools.partial(message, *kind)) for kind in set(kinds)}
        return [shapes[kind] for kind in kinds]


def _stack(items: Sequence[Tree]) -> Tree:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *items) if len(items) > 1 else items[0]


def _unstack(stacked: Tree, count: int) -> list[Tree]:
    if count == 1:
        return [stacked]
    rows = bits.cut(stacked, range(count), [1] * count)
    return jax.tree.map(lambda row: lax.squeeze(row, [0]), rows)


def _map(fn: Callable[[Tree, Tree], Tree], vectors: list[Tree], extras: list[Tree]) -> Tree:
    """Stacks what `fn` gives for each of `vectors` with its small extra, in one loop."""
    if len(vectors) == 1:
        return fn(vectors[0], extras[0])
    if vectors[0][0].size <= _MAX_STACKED:
        return lax.map(lambda pair: fn(*pair), (_stack(vectors), _stack(extras)))
    # Fetched one at a time, they need scratch for one leaf and not for all.
    fetch = [lambda vector=vector: vector for vector in varying.vary_with(vectors, vectors)]
    turns = jnp.arange(len(vectors)), _stack(extras)
    return lax.map(lambda turn: fn(lax.switch(turn[0], fetch), turn[1]), turns)


def _encoded(
    codec: Tree, values: jax.Array, awake: jax.Array | None, state: Tree, key: jax.Array
) -> tuple[Tree, Tree]:
    if awake is None:
        return codec.encode(values, state, key)
    return codec.encode_rows(values, awake), state


def encode(codec: Codec, tree: Tree, state: Feedback, key: jax.Array) -> tuple[jax.Array, Feedback]:
    """Returns uint32 words: a flag for non-finite input, then the leaves' messages."""

    @jax.jit(static_argnums=0)  # traced once for each size
    def encode_leaf(
        rows: int, vectors: tuple[jax.Array, jax.Array], extra: tuple[Tree, jax.Array]
    ) -> Tree:
        (values, spoiled), (old, number) = feedback.added(*vectors), extra
        awake, own_key = (
            resting.awake(*vectors, rows) if rows else None,
            jax.random.fold_in(key, number),
        )
        message, new = _encoded(codec, values.astype(jnp.float32), awake, old, own_key)
        new = trees.keep_dtypes(new, old)
        limit = None if state.clipped_norm is None else codec.residual_limit(new)
        return (
            spoiled,
            message,
            new,
            *feedback.clip(codec.add_to(values, message, -1), limit, codec.decay),
        )

    residuals = filled_leaves(state.residual)
    if not residuals:
        return bits.to_words(False), state
    bundles = _Bundles(codec, residuals)
    vectors = [
        (residual.reshape(-1), jnp.asarray(value, residual.dtype).reshape(-1))
        for residual, value in zip(residuals, filled_leaves(tree), strict=True)
    ]
    extras = [(old, np.int32(i)) for i, old in enumerate(state.codec)]
    results = (
        _map(functools.partial(encode_leaf, rows), *bundle)
        for rows, *bundle in zip(
            bundles.rows, bundles.split(vectors), bundles.split(extras), strict=True
        )
    )
    spoiled, messages, states, kept, lost = zip(*results, strict=True)
    state = feedback.keep(state, bundles.unstack(kept), lost)
    state = state._replace(codec=tuple(bundles.unstack(states)))
    words = bits.to_words((jnp.hstack(spoiled).any(), messages))
    return words, feedback.with_figures(state, codec.report)


def decode(codec: Codec, words: jax.Array, like: Tree) -> Tree:
    """What a message, or the sum of several, stands for; NaN if any is flagged."""
    zeros = varying.vary_with(trees.wide_zeros(like), words)
    return feedback.spoil(add_decoded(codec, zeros, words), words[..., 0].any())


def add_decoded(codec: Codec, total: Tree, words: jax.Array) -> Tree:
    """Adds a message, or each row of several, to `total`, whatever their flags say.

    They are decoded one at a time, so that there is only ever one dense tree.
    """
    leaves = [leaf.reshape(-1) for leaf in filled_leaves(total)]
    bundles = _Bundles(codec, filled_leaves(total))
    shapes = bundles.message_shapes(codec)

    def add(sums: list[Tree], words: jax.Array) -> tuple[list[Tree], None]:
        pairs = zip(sums, bits.from_words(words[1:], shapes), strict=True)
        return [_add_to(codec, *pair) for pair in pairs], None

    sums = [_stack(xs) if xs[0].size <= _MAX_STACKED else xs for xs in bundles.split(leaves)]
    if words.ndim == 1:
        sums, _ = add(sums, words)
    else:
        sums, _ = lax.scan(add, sums, words, unroll=unrolls(codec, words))
    listed = {n for n, bundle in enumerate(sums) if isinstance(bundle, list)}
    return with_filled_leaves(total, bundles.unstack(sums, listed))


def unrolls(codec: Codec | None, rows: jax.Array) -> bool:
    """On CPU, blocks decode ten times faster outside a loop, which is worth compiling twice.

    Where the compiler places the workers, it would then send each row apart, and twice as much.
    """
    is_dense = codec is None or codec.block is not None
    return len(rows) <= 2 and is_dense and not meshes.is_left_to_compiler(rows)


def _add_to(codec: Codec, total: jax.Array | list[jax.Array], message: Tree) -> Tree:
    add = functools.partial(_add_to, codec)
    if isinstance(total, list):
        return list(map(add, total, _unstack(message, len(total))))
    return jax.vmap(add)(total, message) if total.ndim > 1 else codec.add_to(total, message, 1)


def word_count(codec: Codec, like: Tree) -> int:
    """The length of a message."""
    shapes = _Bundles(codec, filled_leaves(like)).message_shapes(codec)
    return jax.eval_shape(bits.to_words, (False, shapes)).size
