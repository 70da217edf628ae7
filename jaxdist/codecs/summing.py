"""Summing encoded trees over workers in lockstep, by whichever collectives move less."""

import functools
import warnings
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.base import trees
from jaxdist.base.collectives import Group
from jaxdist.base.trees import Tree
from jaxdist.codecs import bits, feedback, resting, wire
from jaxdist.codecs.base import Codec
from jaxdist.codecs.feedback import Feedback, filled_leaves, with_filled_leaves
from jaxdist.codecs.largest import TopK
from jaxdist.codecs.low_rank import PowerSGD
from jaxdist.codecs.pieces import InPieces
from jaxdist.codecs.quanta import Threshold
from jaxdist.codecs.tiles import TileTopK

AnyCodec: TypeAlias = Codec | PowerSGD

_WORTH_A_WARNING = 256  # entries
_WORTH_A_ROUNDING = 0.7  # of the bytes; the second rounding of signs shows in the loss


def checked(codec: AnyCodec | None) -> AnyCodec | None:
    if not (codec is None or isinstance(codec, Codec | PowerSGD)):
        raise TypeError(
            "codec must be None, one built by jaxdist.codecs, such as codecs.quantize(4), or an "
            f"instance of a codecs.Codec subclass, but got {codec!r}."
        )
    return InPieces(codec) if isinstance(codec, TopK | TileTopK | Threshold) else codec


def init(codec: AnyCodec | None, like: Tree) -> Feedback | None:
    if codec is None:
        return None
    return codec.init(like) if isinstance(codec, PowerSGD) else wire.init(codec, like)


def total(
    codec: AnyCodec, tree: Tree, state: Feedback, group: Group, key: jax.Array
) -> tuple[Tree, Feedback]:
    """Returns the sum of what the workers' messages stand for, the same on all of them."""
    if isinstance(codec, PowerSGD):
        return codec.total(tree, state, group.sum)
    sizes, p = [leaf.size for leaf in filled_leaves(state.residual)], group.size
    gathered = p * wire.word_count(codec, state.residual)
    if isinstance(codec, resting.ByRows):
        slab = jax.eval_shape(lambda: [x[0] for x in _slabs(codec, state.residual, p)])
        both_ways = sum(wire.word_count(way, slab) for way in (codec, codec.for_answers()))
        if p > 2 and p * both_ways < _WORTH_A_ROUNDING * gathered:
            return _by_slabs(codec, tree, state, group, key)
    elif codec.block and codec.decay == 1 and p > 2 and sizes:
        shard = _round_up(sum(_round_up(size, codec.block) for size in sizes), p * codec.block) // p
        like = jax.ShapeDtypeStruct((shard,), "f4")
        if p * sum(wire.word_count(way, like) for way in (codec, codec.for_answers())) < gathered:
            return _by_shards(codec, codec.block, shard, tree, state, group, key)
    if p > 1 and gathered > 2 * sum(sizes) >= 2 * _WORTH_A_WARNING:
        warnings.warn(
            f"With {p} workers, gathering the messages of {codec} moves "
            f"{gathered / (2 * sum(sizes)):.2f}× as many bytes as no codec. Send a smaller share, "
            "or use signs, quantize or power_sgd, whose traffic does not grow with the workers.",
            stacklevel=2,
        )
    words, state = wire.encode(codec, tree, state, key)
    return wire.decode(codec, group.gather(words), state.residual), state


def _by_shards(
    codec: Codec, block: int, shard: int, tree: Tree, state: Feedback, group: Group, key: jax.Array
) -> tuple[Tree, Feedback]:
    """Worker i sums everyone's i-th shard in float32, and sends the mean back encoded again."""
    pending, spoiled = feedback.put_in(state, tree)
    padded = [bits.rows(x.reshape(-1), block).reshape(-1) for x in pending]
    *starts, end = np.cumsum([0, *(x.size for x in padded)])
    filler = jnp.zeros(group.size * shard - end, jnp.float32)
    shards = jnp.concatenate([*padded, filler]).reshape(group.size, shard)
    like, keys = jnp.zeros(shard, jnp.float32), jax.random.split(key, group.size + 1)

    answers = codec.for_answers()

    def encode(codec: Codec, values: jax.Array, flag: jax.Array, key: jax.Array) -> Tree:
        message, _ = codec.encode(values.astype(jnp.float32), None, key)
        return bits.to_words((flag, message)), codec.add_to(values, message, -1)

    def leaves_of(stacked: jax.Array) -> list[jax.Array]:
        pieces = bits.cut(stacked.reshape(-1), starts, [x.size for x in pending])
        return [piece.astype(x.dtype) for piece, x in zip(pieces, pending, strict=True)]

    messages, unsent = jax.vmap(functools.partial(encode, codec), (0, None, 0))(
        shards, spoiled, keys[1:]
    )
    mean = wire.decode(codec, group.all_to_all(messages), like) / group.size
    sound = jnp.isfinite(mean)
    reply, lost = encode(answers, jnp.where(sound, mean, 0), ~sound.all(), keys[0])
    unsent = unsent.at[group.index()].add(group.size * lost)  # the second rounding is fed back too

    replies = group.gather(reply)
    means = jax.vmap(lambda words: wire.add_decoded(answers, like, words))(replies)
    summed = with_filled_leaves(state.residual, leaves_of(means * group.size))
    return feedback.spoil(summed, replies[:, 0].any()), feedback.keep(state, leaves_of(unsent))


def _slabs(codec: Codec, tree: Tree, count: int) -> list[jax.Array]:
    """Each leaf, with its rows dealt along a new first axis of `count`."""

    def dealt(leaf: jax.Array) -> jax.Array:
        rows = resting.row_count(codec, jnp.shape(leaf))
        flat = jnp.reshape(leaf, (rows, -1) if rows else -1)
        padded = jnp.pad(flat, [(0, -len(flat) % count), (0, 0)][: flat.ndim])
        return padded.reshape(count, -1, *flat.shape[1:])

    return [dealt(leaf) for leaf in filled_leaves(tree)]


def _by_slabs(
    codec: Codec, tree: Tree, state: Feedback, group: Group, key: jax.Array
) -> tuple[Tree, Feedback]:
    """`_by_shards` for a codec that must see rows: worker i sums the i-th slab of every leaf."""

    def encode(codec: Codec, values: Tree, residual: Tree) -> tuple[jax.Array, Tree]:
        words, after = wire.encode(codec, values, state._replace(residual=residual), key)
        return words, after.residual

    def leaves_of(slabs: list[jax.Array]) -> list[jax.Array]:
        sizes = (leaf.size for leaf in filled_leaves(state.residual))
        return [x.ravel()[:size] for x, size in zip(slabs, sizes, strict=True)]

    p, answers = group.size, codec.for_answers()
    slabs = (_slabs(codec, x, p) for x in (tree, state.residual))
    messages, unsent = jax.vmap(functools.partial(encode, codec))(*slabs)
    like = [jnp.zeros_like(x[0]) for x in unsent]
    mean = trees.divide(wire.decode(codec, group.all_to_all(messages), like), p)
    reply, lost = encode(answers, mean, like)
    unsent = [x.at[group.index()].add(p * own) for x, own in zip(unsent, lost, strict=True)]

    replies = group.gather(reply)
    means = jax.vmap(lambda words: wire.add_decoded(answers, like, words))(replies)
    summed = with_filled_leaves(state.residual, leaves_of(trees.scale(means, p)))
    return feedback.spoil(summed, replies[:, 0].any()), feedback.keep(state, leaves_of(unsent))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
