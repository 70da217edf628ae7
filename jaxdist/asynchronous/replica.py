"""The worker's side of a rule, outside lockstep: it steps, offers and adopts."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
import optax

from jaxdist import exchange, extras
from jaxdist.asynchronous.server import Push, Reply
from jaxdist.base import devices, trees
from jaxdist.base.trees import Count, Tree
from jaxdist.clock import set_clock
from jaxdist.codecs import summing
from jaxdist.codecs.base import Codec
from jaxdist.copies import Copies
from jaxdist.fragments import Fragments
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rows
from jaxdist.state import same_dtypes

Send: TypeAlias = Callable[[Push], Reply]


class ReplicaState(NamedTuple):
    """`params` and `anchor` are None under a rule whose workers never stray from the center."""

    params: Tree
    anchor: Tree
    local: Tree
    feedback: tuple[Tree, ...]


class Compiled:
    """A rule's worker-side functions, compiled once for all workers."""

    def __init__(self, rule: Rule, codec: Codec | None, like: Tree, workers: int) -> None:
        self.rule, self.codec, self.workers = rule, codec, workers
        self.fragments = Fragments.of(rule, like)
        self.step = jax.jit(self._step)
        self.local_step = jax.jit(self._local_step, donate_argnums=(0, 1))
        self.offer, self.adopt = jax.jit(self._offer), jax.jit(self._adopt)
        self.apply = jax.jit(optax.apply_updates)
        self.follow, self.copies = jax.jit(self._follow), Copies({})
        self.pushes_gradients = codec is None and rule.sends_gradients

    def init(self, params: Tree) -> ReplicaState:
        feedback = tuple(summing.init(self.codec, part) for part in self.fragments.split(params))
        own = None if self.rule.sync_every is None else params
        return ReplicaState(own, trees.widen(own), self.rule.init_local(params), feedback)

    def _step(
        self, params: Tree, local: Tree, grads: Tree, context: Context, clock: Count | None
    ) -> tuple[Tree, Tree]:
        timed = set_clock(local, clock)

        def step(extra: dict[str, Tree]) -> tuple[Tree, Tree]:
            own = replace(context, extra=extra)
            self.copies = Copies.of(self.rule, timed, params, grads, own)
            return self.rule.step(timed, params, grads, own)

        update, new = extras.offering(context.extra, step)
        return update, same_dtypes(new, local)

    def _follow(self, local: Tree, params: Tree, update: Tree, moved: Tree) -> Tree:
        """`local`, for a worker that is at `moved`, and not where its `update` led."""
        return self.copies.follow(
            local, update, trees.subtract(*trees.widen((moved, params))), params
        )

    def _local_step(self, params: Tree, local: Tree, *args: Tree) -> tuple[Tree, Tree]:
        update, local = self._step(params, local, *args)
        return optax.apply_updates(params, update), local

    def _offer(self, params: Tree, update: Tree, *args: Tree) -> tuple[Tree, Tree]:
        if self.rule.sync_every is not None:
            update = trees.widen(rows.densify(update, params))
        return exchange.offer(self.rule, self.codec, params, update, *args)

    def _adopt(
        self, params: Tree, update: Tree, anchor: Tree, center: Tree, met: Tree, context: Context
    ) -> Tree:
        update = trees.widen(rows.densify(update, params))
        if not self.rule.meets:  # the contribution is the message, so it did not travel back
            met, _ = exchange.offer(self.rule, None, params, update, anchor, None, context)
        return exchange.adopt(self.rule, params, update, met, center, context)


class Replica:
    """One worker's state, on its device. A push that raises leaves it as it was.

    Attributes:
        steps: The rule's steps so far.
        version: The center's version, as the worker last heard it.
        clock: The step that schedules are at, or None to let them count for themselves.
        value: The latest loss, for optimizers that take it, or None.
    """

    def __init__(self, compiled: Compiled, worker: int, params: Tree, device: jax.Device) -> None:
        self._compiled, self.worker, self.device = compiled, worker, device
        state = devices.copy_to(compiled.init(params), device)
        self.state: ReplicaState = state._replace(local=trees.own_keys(state.local, worker))
        self.steps = self.version = 0
        self.clock: int | None = None
        self.value: float | None = None
        self._latest: tuple[Tree, Tree] | None = None  # parameters, and the update made of them

    def share(self, params: Tree, grads: Tree, send: Send) -> None:
        """A step of a rule that exchanges every time, with `grads` computed at `params`."""
        compiled, state, step, message = self._compiled, self.state, self.steps + 1, grads
        if not compiled.pushes_gradients:
            context, local = self._context(step), state.local
            if compiled.copies and self._latest:
                local = compiled.follow(local, *self._latest, params)
            update, local = compiled.step(params, local, grads, context, self.clock)
            message, feedback = compiled.offer(params, update, params, state.feedback[0], context)
            state = state._replace(local=local, feedback=(feedback,))
        self._push(send, step, 0, message)
        self._latest = (params, update) if compiled.copies else None
        self.state, self.steps = state, step

    def step(self, grads: Tree, send: Send) -> None:
        """A step of a periodic rule."""
        compiled, state, step = self._compiled, self.state, self.steps + 1
        arguments = (state.params, state.local, grads, self._context(step), self.clock)
        if due := [j for j in range(compiled.fragments.count) if compiled.rule.due(step, j)]:
            update, local = compiled.step(*arguments)
            self.state = self._exchanged(due, update, local, step, send)
        else:
            params, local = compiled.local_step(*arguments)
            self.state = state._replace(params=params, local=local)
        self.steps = step

    def flush(self, send: Send, everything: bool) -> None:
        """Exchanges the fragments that have stepped since their last exchange, or `everything`."""
        rule, count = self._compiled.rule, self._compiled.fragments.count
        behind = [j for j in range(count) if everything or not rule.due(self.steps, j)]
        pairs = zip(*map(jax.tree.leaves, (self.state.params, self.state.anchor)), strict=True)
        if behind and any((own != anchor).any() for own, anchor in pairs):
            nothing = trees.wide_zeros(self.state.params)
            self.state = self._exchanged(
                behind,
                nothing,
                self.state.local,
                self.steps,
                lambda p: send(p._replace(early=True)),
            )

    def _context(self, step: int) -> Context:
        extra = {} if self.value is None else {"value": self.value}
        return Context(step, self.worker, self._compiled.workers, extra, self.version)

    def _push(self, send: Send, step: int, fragment: int, message: Tree) -> Reply:
        push = Push(
            self.worker, step, self.version, message, fragment, self.clock, False, self.value
        )
        reply = send(push)
        self.version = reply.version
        return reply

    def _exchanged(
        self, due: list[int], update: Tree, local: Tree, step: int, send: Send
    ) -> ReplicaState:
        compiled, state, feedback = self._compiled, self.state, list(self.state.feedback)
        split, join = compiled.fragments.split, compiled.fragments.join
        if compiled.rule.split_leaves:
            update = rows.densify(update, state.params)
        params, updates, anchors = map(split, (state.params, update, state.anchor))
        for j in due:
            context, own = self._context(step), (params[j], updates[j], anchors[j])
            message, feedback[j] = compiled.offer(*own, feedback[j], context)
            reply = self._push(send, step, j, message)
            anchors[j], met = devices.to_device((reply.center, reply.contribution), self.device)
            updates[j] = compiled.adopt(*own, anchors[j], met, context)
        moved = compiled.apply(state.params, join(updates))
        if compiled.copies:
            local = compiled.follow(local, state.params, update, moved)
        return ReplicaState(moved, join(anchors), local, tuple(feedback))
