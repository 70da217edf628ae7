"""The kinds of step in lockstep: together, alone, and alone with the exchanges that are due."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from jaxdist.base import trees
from jaxdist.base.branching import branch
from jaxdist.base.collectives import Group
from jaxdist.base.shards import Spread, spread_of
from jaxdist.base.trees import Flag, Tree
from jaxdist.fragments import Fragments
from jaxdist.lockstep import sharded_sum
from jaxdist.lockstep.meeting import Method, Part, meet
from jaxdist.lockstep.turn import Turn
from jaxdist.rule import Context
from jaxdist.sparse import rows
from jaxdist.state import Overlapping, RuleState, axes_within, find_states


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
    rule, spread = method.rule, _spread(method, state, grads, params)
    # Nested optimizers' axes count too: a vmap over any of them would batch the predicate.
    axes, fragments = axes_within(state), Fragments.of(rule, params)
    local, move = state.local if rule.overlap else (state.local, None)
    step, state = _alone_or_warming_up(method, grads, state._replace(local=local), params, context)
    # Tables take their step first, in place, so that an idle branch has nothing to do.
    update, center, traffic = rows.settle(step, params, like=step), state.center, state.traffic
    due = [rule.due(context.step, j) for j in range(fragments.count)]
    warm, shared, feedback = context.step > rule.warmup_steps, [*state.shared], [*state.feedback]
    for j in range(fragments.count):
        early = flush is not False and flush & jnp.logical_not(due[j]) & warm
        # As under every driver, those that are due commit before those that are flushed.
        commits = context.round + jnp.where(early, j + sum(due[j:]), sum(due[:j])).astype(jnp.int32)
        turn = Turn(method, spread, axes, fragments, j, dataclasses.replace(context, round=commits))
        whole = Part(update, center, shared[j], feedback[j], traffic, move)
        update, center, shared[j], feedback[j], traffic, move = turn.take(
            whole, step, params, due[j], early, flush
        )
    return update, state._replace(
        local=Overlapping(state.local, move) if rule.overlap else state.local,
        center=center,
        shared=tuple(shared),
        feedback=tuple(feedback),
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


def _spread(method: Method, state: RuleState, grads: Tree, params: Tree | None) -> Spread:
    # Workers whose own optimizers exchange on every step never differ, unless that is masked.
    def is_masked(node: Tree) -> bool:
        return isinstance(node, optax.MaskedState)

    local = jax.tree.map(lambda x: None if is_masked(x) else x, state.local, is_leaf=is_masked)
    inner = [found for found in find_states(local) if found.is_rule]
    twins = dict.fromkeys(axis for f in inner if not f.under("center") for axis in f.axes)
    return spread_of(grads if params is None else params, state.step, method.axes, tuple(twins))


def _first_workers_key(key: jax.Array, group: Group) -> jax.Array:
    data = group.gather(jax.random.key_data(key))[0]
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
