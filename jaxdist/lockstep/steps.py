"""The kinds of step in lockstep: together, alone, and alone with the exchanges that are due."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from jaxdist import exchange
from jaxdist.base import trees
from jaxdist.base.branching import branch
from jaxdist.base.collectives import Group
from jaxdist.base.trees import Flag, Tree
from jaxdist.fragments import Fragments
from jaxdist.lockstep.meeting import Method, Part, meet
from jaxdist.rule import Context
from jaxdist.sparse import rows
from jaxdist.sparse.merging import sum_over
from jaxdist.state import RuleState, axes_within


def together(
    method: Method, grads: Tree, state: RuleState, params: Tree, context: Context
) -> tuple[Tree, RuleState]:
    update, local = method.rule.step(state.local, params, grads, context)
    part = Part(update, params, state.shared[0], state.feedback[0], state.traffic)
    _, change, part = meet(method, part, params, context)
    return change, state._replace(
        local=local, shared=(part.shared,), feedback=(part.feedback,), traffic=part.traffic
    )


def periodic(
    method: Method, grads: Tree, state: RuleState, params: Tree, context: Context, flush: Flag
) -> tuple[Tree, RuleState]:
    # Nested optimizers' axes count too: a vmap over any of them would batch the predicate.
    rule, axes = method.rule, axes_within(state)
    update, state = _alone_or_warming_up(method, grads, state, params, context)
    fragments = Fragments(params, rule.fragments)
    due = [rule.due(context.step, j) for j in range(fragments.count)]
    warm, traffic, parts = context.step > rule.warmup_steps, state.traffic, []
    for j in range(fragments.count):
        # As under every driver, those that are due commit before those that are flushed.
        early = flush is not False and flush & jnp.logical_not(due[j]) & warm
        before = jnp.where(early, j + sum(due[j:]), sum(due[:j])).astype(jnp.int32)
        turn = dataclasses.replace(context, round=context.round + before)
        own, center, x = (fragments.part(tree, j) for tree in (update, state.center, params))
        part = Part(own, center, state.shared[j], state.feedback[j], traffic)
        parts.append(branch(due[j] | early, axes, *_exchange_or_not(method, part, x, turn, early)))
        traffic = parts[-1].traffic
    return fragments.join([part.update for part in parts]), state._replace(
        center=fragments.join([part.center for part in parts]),
        shared=tuple(part.shared for part in parts),
        feedback=tuple(part.feedback for part in parts),
        traffic=traffic,
    )


def _alone_or_warming_up(
    method: Method, grads: Tree, state: RuleState, params: Tree, context: Context
) -> tuple[Tree, RuleState]:
    def alone(grads: Tree = grads, local: Tree = state.local) -> tuple[Tree, RuleState]:
        update, local = method.rule.step(local, params, grads, context)
        local = trees.keep_dtypes(local, state.local)
        return trees.keep_dtypes(update, params), state._replace(local=local)

    def warm_up() -> tuple[Tree, RuleState]:
        group = Group(method.axes)
        mean = trees.divide(sum_over(group, grads), group.size)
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


def _exchange_or_not(
    method: Method, part: Part, params: Tree, context: Context, early: Flag
) -> tuple[Callable[[], Part], Callable[[], Part]]:
    # Tables take their step first, in place, so that the idle branch has nothing to do.
    idle = part._replace(update=rows.settle(part.update, params, like=part.update))

    def exchanged() -> Part:
        start, update = rows.unsettle(idle.update, part.update, params)
        x, update = start, trees.widen(update)
        if early is not False:
            # An early exchange comes after the step, so that the step's work is in it.
            taken = jax.tree.map(lambda u: jnp.where(early, u, 0), update)
            x, update = optax.apply_updates(x, taken), trees.subtract(update, taken)
        contribution, change, new = meet(method, part._replace(update=update), x, context)
        center = optax.apply_updates(part.center, change)
        update = exchange.adopt(method.rule, x, update, contribution, center, context)
        if early is not False:
            update = optax.tree.add(update, taken)
        update = rows.settle(update, start, like=part.update)
        return trees.keep_dtypes(new._replace(update=update, center=center), idle)

    return exchanged, lambda: idle


def _first_workers_key(key: jax.Array, group: Group) -> jax.Array:
    data = group.gather(jax.random.key_data(key))[0]
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
