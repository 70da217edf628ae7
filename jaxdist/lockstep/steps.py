"""The kinds of step in lockstep: together, alone, and alone with the exchanges that are due."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist import exchange
from jaxdist.base import trees
from jaxdist.base.branching import branch
from jaxdist.base.collectives import Group
from jaxdist.base.shards import Spread, spread_of
from jaxdist.base.trees import Flag, Tree
from jaxdist.fragments import Fragments
from jaxdist.lockstep import sharded_sum
from jaxdist.lockstep.meeting import Method, Part, meet
from jaxdist.rule import Context
from jaxdist.sparse import rows
from jaxdist.state import RuleState, axes_within, find_states


def together(
    method: Method, grads: Tree, state: RuleState, params: Tree, context: Context
) -> tuple[Tree, RuleState]:
    update, local = method.rule.step(state.local, params, grads, context)
    part = Part(update, params, state.shared[0], state.feedback[0], state.traffic)
    _, change, part = meet(method, _spread(method, state, grads, params), part, params, context)
    return change, state._replace(
        local=local, shared=(part.shared,), feedback=(part.feedback,), traffic=part.traffic
    )


def periodic(
    method: Method, grads: Tree, state: RuleState, params: Tree, context: Context, flush: Flag
) -> tuple[Tree, RuleState]:
    # Nested optimizers' axes count too: a vmap over any of them would batch the predicate.
    rule, axes = method.rule, axes_within(state)
    update, state = _alone_or_warming_up(method, grads, state, params, context)
    fragments, spread = Fragments.of(rule, params), _spread(method, state, grads, params)
    due = [rule.due(context.step, j) for j in range(fragments.count)]
    warm, shared, feedback = context.step > rule.warmup_steps, [*state.shared], [*state.feedback]
    # Tables take their step first, in place, so that an idle branch has nothing to do.
    result, center, traffic = rows.settle(update, params, like=update), state.center, state.traffic
    for j in range(fragments.count):
        # As under every driver, those that are due commit before those that are flushed.
        early = flush is not False and flush & jnp.logical_not(due[j]) & warm
        before = jnp.where(early, j + sum(due[j:]), sum(due[:j])).astype(jnp.int32)
        turn = _Turn(
            method, spread, fragments, j, dataclasses.replace(context, round=context.round + before)
        )
        own, x, *carried = (fragments.touched(t, j) for t in (update, params, result, center))
        idle = Part(carried[0], carried[1], shared[j], feedback[j], traffic)
        exchanged = functools.partial(turn.exchanged, idle, own, x, early)
        part = branch(due[j] | early, axes, exchanged, functools.partial(Part, *idle))
        result, center = (
            fragments.overlay(result, part.update),
            fragments.overlay(center, part.center),
        )
        shared[j], feedback[j], traffic = part.shared, part.feedback, part.traffic
    return result, state._replace(
        center=center, shared=tuple(shared), feedback=tuple(feedback), traffic=traffic
    )


def _alone_or_warming_up(
    method: Method, grads: Tree, state: RuleState, params: Tree, context: Context
) -> tuple[Tree, RuleState]:
    def alone(grads: Tree = grads, local: Tree = state.local) -> tuple[Tree, RuleState]:
        update, local = method.rule.step(local, params, grads, context)
        local = trees.keep_dtypes(local, state.local)
        return trees.keep_dtypes(update, params), state._replace(local=local)

    def warm_up() -> tuple[Tree, RuleState]:
        group, spread = Group(method.axes), _spread(method, state, grads, params)._replace(twins=())
        total, _ = sharded_sum.total(None, grads, None, group, spread, jax.random.key(0))
        mean = trees.divide(total, group.size)
        # A noisy optimizer must draw alike on every worker now, and apart afterwards.
        local = trees.map_keys(lambda key: _first_workers_key(key, group), state.local)
        update, new = alone(trees.keep_dtypes(mean, grads), local)
        return update, new._replace(
            local=trees.own_keys(new.local, context.worker),
            center=trees.widen(optax.apply_updates(params, update)),
            traffic=state.traffic.after_exchange(group.sent, group.received),
        )

    if not method.rule.warmup_steps:
        return alone()
    # A mean has more rows than one worker's gradient.
    branches = (
        rows.with_equal_rows(warm_up, alone) if rows.sparse_paths(grads) else [warm_up, alone]
    )
    return branch(context.step <= method.rule.warmup_steps, axes_within(state), *branches)


class _Turn(NamedTuple):
    method: Method
    spread: Spread
    fragments: Fragments
    fragment: int
    context: Context

    def exchanged(self, idle: Part, step: Tree, params: Tree, early: Flag) -> Part:
        """The trees hold whole leaves. Cutting them here spares a local step the copies."""
        method, spread, fragments, j, context = self
        start, update = rows.unsettle(idle.update, step, params)
        start, update, center = (fragments.part(t, j) for t in (start, update, idle.center))
        x, update = start, trees.widen(update)
        if early is not False:
            # An early exchange comes after the step, so that the step's work is in it.
            taken = jax.tree.map(lambda u: jnp.where(early, u, 0), update)
            x, update = optax.apply_updates(x, taken), trees.subtract(update, taken)
        part = idle._replace(update=update, center=center)
        contribution, change, part = meet(method, spread, part, x, context)
        center = optax.apply_updates(center, change)
        update = exchange.adopt(method.rule, x, update, contribution, center, context)
        if early is not False:
            update = optax.tree.add(update, taken)
        update = fragments.paste(idle.update, rows.settle(update, start, like=step), j)
        part = part._replace(update=update, center=fragments.paste(idle.center, center, j))
        return trees.keep_dtypes(part, idle)


def _spread(method: Method, state: RuleState, grads: Tree, params: Tree | None) -> Spread:
    # Workers whose own optimizers exchange on every step never differ.
    inner = [found for found in find_states(state.local) if found.is_rule]
    twins = dict.fromkeys(axis for f in inner if not f.under("center") for axis in f.axes)
    return spread_of(grads if params is None else params, state.step, method.axes, tuple(twins))


def _first_workers_key(key: jax.Array, group: Group) -> jax.Array:
    data = group.gather(jax.random.key_data(key))[0]
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
