"""The compiled programs that exchange one fragment."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

from jaxdist import exchange
from jaxdist.base import abstract, meshes, trees
from jaxdist.base.trees import Tree
from jaxdist.codecs import summing, wire
from jaxdist.islands.messages import Messages
from jaxdist.islands.sites import Site
from jaxdist.islands.terms import Plan
from jaxdist.rule import Context


class Held(NamedTuple):
    """One fragment's state. An island on an open link leaves `shared` to the server."""

    center: Tree
    shared: Tree
    feedback: Tree


def _start(plan: Plan, keeps_shared: bool, part: Tree) -> Held:
    center = trees.widen(part)
    shared = plan.rule.init_shared(center) if keeps_shared else None
    held = Held(center, shared, summing.init(plan.codec, part))
    return trees.keep_dtypes(held, held)


def held_like(plan: Plan, part: Tree, site: Site, keeps_shared: bool) -> Held:
    def placed(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        sharding = meshes.named_sharding(leaf)
        return site.describe(leaf, sharding.spec if sharding else P())

    shapes = abstract.also_abstract(lambda part: _start(plan, keeps_shared, part))(part)
    return jax.tree.map(placed, shapes)


class Portion:
    """Each program takes and returns arrays at `site`, and changes none of its arguments.

    Attributes:
        like: The fragment's state.
        messages: What an island sends.
        answers: What a server sends back: a change of the center, or the center.
    """

    def __init__(
        self, plan: Plan, part: Tree, site: Site, *, whole: bool, keeps_shared: bool
    ) -> None:
        self._rule, self._codec, self._part, self._site = plan.rule, plan.codec, part, site
        self.like = like = held_like(plan, part, site, keeps_shared)
        context = Context(jnp.int32(1), jnp.int32(0), plan.same_as(2))
        sent = abstract.shapes(
            lambda both: self._send(both[0], both[1], context), (like.center, part)
        )
        placed = jax.tree.map(lambda x, at: x.update(sharding=at.sharding), sent, part)
        self.messages = Messages(plan.codec, placed, site, whole)
        self.answers = Messages(plan.codec and plan.codec.for_answers(), like.center, site, whole)
        self.start = site.jit(lambda part: _start(plan, keeps_shared, part), like)
        self.offer = site.jit(self._offer, (self.messages.shapes, like.feedback, None))
        self.close = site.jit(self._close, (like.center, like.shared, like.center, None))
        self.follow = site.jit(self._follow, like.center)
        self.adopt = site.jit(self._adopt, like.center)

    def center_of(self, leaves: list[np.ndarray]) -> Tree:
        like = self.like.center
        return self._site.put(jax.tree.unflatten(jax.tree.structure(like), leaves), like)

    def _send(self, center: Tree, sent: Tree, context: Context) -> Tree:
        # Measured from the center as the island could hold it, rounding is not taken for progress.
        anchor = trees.widen(jax.tree.map(_rounded, center, self._part))
        zeros = trees.wide_zeros(sent)
        return exchange.offer(self._rule, None, sent, zeros, anchor, None, context)[0]

    def _offer(self, held: Held, sent: Tree, context: Context) -> Tree:
        """Returns the message's arrays, the new feedback, and the distance from the center."""
        message, key = (
            self._send(held.center, sent, context),
            wire.key_for(context.step, context.worker),
        )
        arrays, feedback = self.messages.pack(message, held.feedback, key)
        rounded = jax.tree.map(_rounded, held.center, self._part)
        drift = optax.tree.norm(trees.subtract(*trees.widen((rounded, sent))))
        return arrays, trees.keep_dtypes(feedback, held.feedback), drift

    def _close(
        self,
        held: Held,
        sent: Tree,
        gathered: list[jax.Array],
        indices: jax.Array,
        weights: jax.Array | None,
        context: Context,
        early: jax.Array,
    ) -> Tree:
        """From every island's message: the new center and shared state, the move, and its norm."""

        def absorb(total: Tree, row: Tree) -> tuple[Tree, Tree]:
            arrays, index, weight = row
            message, whose = (
                self.messages.unpack(arrays),
                dataclasses.replace(context, worker=index),
            )
            return exchange.absorb(self._rule, held.center, total, message, weight, whose)

        rows, count = (gathered, indices, weights), len(indices)
        total, _ = jax.lax.scan(
            lambda total, row: (absorb(total, row)[0], None),
            trees.wide_zeros(sent),
            rows,
            unroll=wire.unrolls(self._codec, indices),
        )
        _, own = absorb(
            None, jax.tree.map(lambda x: x[jnp.argmax(indices == context.worker)], rows)
        )
        change, shared = exchange.close(
            self._rule,
            held.center,
            held.shared,
            total,
            count,
            context,
            mean_weight=None if weights is None else weights.mean(),
            early=early,
        )
        center = optax.apply_updates(held.center, change)
        return center, shared, self._move(sent, own, center, context), optax.tree.norm(change)

    def _follow(self, center: Tree, answer: list[jax.Array]) -> Tree:
        # Fused with the decoding, the sum would be rounded differently on different hardware.
        return optax.apply_updates(
            center, jax.lax.optimization_barrier(self.answers.unpack(answer))
        )

    def _adopt(self, center: Tree, sent: Tree, own: list[jax.Array], context: Context) -> Tree:
        return self._move(sent, self.messages.unpack(own), center, context)

    def _move(self, sent: Tree, own: Tree, center: Tree, context: Context) -> Tree:
        move = exchange.adopt(self._rule, sent, trees.wide_zeros(sent), own, center, context)
        return trees.keep_dtypes(move, center)


def _rounded(wide: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """A cast there and back would be cancelled by XLA, unless it is kept apart."""
    return (
        wide if wide.dtype == like.dtype else jax.lax.optimization_barrier(wide.astype(like.dtype))
    )
