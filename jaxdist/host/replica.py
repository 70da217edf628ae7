"""The worker's side of a rule, outside lockstep."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import optax

from jaxdist import trees
from jaxdist.codecs import exchange, wire
from jaxdist.codecs.base import Codec
from jaxdist.fragments import Fragments
from jaxdist.host import intake
from jaxdist.host.clock import set_clock
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rows
from jaxdist.trees import Tree

# Given a fragment's number and its message, returns a `server.Reply`.
Push: TypeAlias = Callable[[int, Tree], Any]


class ReplicaState(NamedTuple):
    """`params` and `anchor` are None under a rule whose workers never stray from the center."""

    params: Tree
    anchor: Tree
    local: Tree
    feedback: tuple[Tree, ...]


class Arithmetic:
    """A rule's worker-side functions, compiled once for all workers."""

    def __init__(self, rule: Rule, codec: Codec | None, like: Tree, workers: int) -> None:
        self.rule, self.codec, self.workers = rule, codec, workers
        self.fragments = Fragments(like, rule.fragments)
        self.step = jax.jit(self._step)
        self.local_step = jax.jit(self._local_step, donate_argnums=(0, 1))
        self.send, self.receive = jax.jit(self._send), jax.jit(self._receive)
        self.apply = jax.jit(optax.apply_updates)
        overrides = (
            getattr(type(rule), name) is not getattr(Rule, name) for name in ("step", "send")
        )
        self.sends_gradients = codec is None and not any(overrides)

    def init(self, params: Tree) -> ReplicaState:
        feedback = tuple(exchange.init(self.codec, part) for part in self.fragments.split(params))
        own = None if self.rule.sync_every is None else params
        return ReplicaState(own, trees.widen(own), self.rule.init_local(params), feedback)

    def _step(
        self, params: Tree, local: Tree, grads: Tree, when: Any, clock: Any
    ) -> tuple[Tree, Tree]:
        context = Context(when[0], when[1], self.workers)
        update, new = self.rule.step(set_clock(local, clock), params, grads, context)
        if self.rule.sync_every is None and self.codec:
            rows.refuse_codec(update)
        return update, trees.keep_dtypes(new, local)

    def _local_step(self, params: Tree, local: Tree, *args: Any) -> tuple[Tree, Tree]:
        update, local = self._step(params, local, *args)
        return optax.apply_updates(params, update), local

    def _send(
        self, params: Tree, update: Tree, anchor: Tree, feedback: Tree, when: Any
    ) -> tuple[Tree, Tree]:
        if self.rule.sync_every is not None:
            update = trees.widen(rows.densify(update, params))
        message = self.rule.send(params, update, anchor, Context(when[0], when[1], self.workers))
        if self.codec is None:
            return message, feedback
        return wire.encode(self.codec, message, feedback, wire.key_for(*when))

    def _receive(
        self, params: Tree, update: Tree, contribution: Tree, anchor: Tree, center: Tree, when: Any
    ) -> Tree:
        update, context = (
            trees.widen(rows.densify(update, params)),
            Context(when[0], when[1], self.workers),
        )
        if contribution is None:  # it is the message, so it did not travel back
            contribution = self.rule.send(params, update, anchor, context)
        return self.rule.receive(params, update, contribution, center, context)


class Replica:
    """One worker's state, on its device. A push that raises leaves it as it was."""

    def __init__(self, arithmetic: Arithmetic, worker: int, params: Tree, device: Any) -> None:
        self._math, self.worker, self.device = arithmetic, worker, device
        self.state: ReplicaState = intake.copy_to(arithmetic.init(params), device)
        self.state = self.state._replace(local=trees.own_keys(self.state.local, worker))
        self.steps = 0

    def share(self, params: Tree, grads: Tree, clock: int | None, push: Push) -> None:
        """A step of a rule that exchanges every time, with `grads` computed at `params`."""
        math, state, when = self._math, self.state, (self.steps + 1, self.worker)
        if math.sends_gradients:
            push(0, grads)
        else:
            update, local = math.step(params, state.local, grads, when, clock)
            message, feedback = math.send(params, update, params, state.feedback[0], when)
            push(0, message)
            self.state = state._replace(local=local, feedback=(feedback,))
        self.steps += 1

    def step(self, grads: Tree, clock: int | None, push: Push) -> None:
        """A step of a periodic rule."""
        math, state, when = self._math, self.state, (self.steps + 1, self.worker)
        if due := [j for j in range(math.fragments.count) if math.rule.due(when[0], j)]:
            update, local = math.step(state.params, state.local, grads, when, clock)
            self.state = self._exchanged(due, update, when, push)._replace(local=local)
        else:
            params, local = math.local_step(state.params, state.local, grads, when, clock)
            self.state = state._replace(params=params, local=local)
        self.steps += 1

    def flush(self, push: Push) -> None:
        """Exchanges the fragments that have stepped since their last exchange."""
        math = self._math
        behind = [j for j in range(math.fragments.count) if not math.rule.due(self.steps, j)]
        if math.rule.sync_every is not None and behind and self._has_strayed():
            nothing = trees.wide_zeros(self.state.params)
            self.state = self._exchanged(behind, nothing, (self.steps, self.worker), push)

    def _has_strayed(self) -> bool:
        """False for a worker that has just started from the center, as after a resize."""
        pairs = zip(*map(jax.tree.leaves, (self.state.params, self.state.anchor)), strict=True)
        return any((own != anchor).any() for own, anchor in pairs)

    def _exchanged(self, due: list[int], update: Tree, when: Any, push: Push) -> ReplicaState:
        math, state = self._math, self.state
        params, updates, anchors = map(math.fragments.split, (state.params, update, state.anchor))
        feedback = list(state.feedback)
        for j in due:
            message, feedback[j] = math.send(params[j], updates[j], anchors[j], feedback[j], when)
            reply = push(j, message)
            center, contribution = intake.to_device((reply.center, reply.contribution), self.device)
            updates[j] = math.receive(params[j], updates[j], contribution, anchors[j], center, when)
            anchors[j] = center
        moved = math.apply(state.params, math.fragments.join(updates))
        return ReplicaState(moved, math.fragments.join(anchors), state.local, tuple(feedback))
