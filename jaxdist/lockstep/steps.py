"""The kinds of step in lockstep: together, alone, and alone with the exchanges that are due."""

import dataclasses
from collections.abc import Sequence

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
from jaxdist.lockstep import sharded_sum, starting, weights
from jaxdist.lockstep.meeting import Method, Part, meet
from jaxdist.lockstep.turn import Turn
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rows
from jaxdist.state import (
    Overlapping,
    RuleState,
    axes_within,
    find_states,
    holds_work,
    same_dtypes,
    with_verdict,
)


def together(
    method: Method, grads: Tree, state: RuleState, params: Tree, context: Context
) -> tuple[Tree, RuleState]:
    update, local = method.rule.step(state.local, params, grads, context)
    part = Part(update, params, state.shared[0], state.feedback[0], state.traffic)
    _, change, part = meet(method, _spread(method, state, grads, params), part, params, context)
    local = method.copies.follow(local, update, change, params)
    return change, state._replace(
        local=local, shared=(part.shared,), feedback=(part.feedback,), traffic=part.traffic
    )


def periodic(
    method: Method, grads: Tree, state: RuleState, params: Tree, context: Context, flush: Flag
) -> tuple[Tree, RuleState]:
    rule = method.rule
    step, stepped = _alone_or_warming_up(method, grads, _own(rule, state), params, context)
    due = [rule.due(context.step, j) for j in range(Fragments.of(rule, params).count)]
    warm = context.step > rule.warmup_steps
    early = [flush is not False and flush & jnp.logical_not(now) & warm for now in due]
    first = starting.is_in_doubt() and context.step == rule.warmup_steps + 1
    return _turns(method, step, state, stepped, params, context, (due, early, flush), first)


def closing(
    method: Method, state: RuleState, params: Tree, context: Context
) -> tuple[Tree, RuleState]:
    """After the step that `context` is of. The rule's inner optimizer closes, and does not step."""
    rule, nothing = method.rule, jax.tree.map(jnp.zeros_like, params)
    if rule.sync_every is None and holds_work(state.local):
        return together(method, nothing, state, params, context)
    if rule.sync_every is None:
        context = weights.agreed(context, method.axes)
        change, shared = exchange.close(rule, params, state.shared[0], nothing, 1, context)
        return change, state._replace(shared=(shared,))
    step, stepped, moved = nothing, _own(rule, state), jnp.bool(False)
    if holds_work(stepped.local):
        step, stepped = _alone_or_warming_up(method, nothing, stepped, params, context)
        moves = jnp.array([(x != 0).any() for x in jax.tree.leaves(step)]).any()
        moved = Group(axes_within(state)).sum(moves.astype(jnp.int32)) > 0
    count, warm = Fragments.of(rule, params).count, context.step > rule.warmup_steps
    early = [warm & (moved | jnp.logical_not(rule.due(context.step, j))) for j in range(count)]
    return _turns(method, step, state, stepped, params, context, ([False] * count, early, True))


def _own(rule: Rule, state: RuleState) -> RuleState:
    return state._replace(local=state.local.own) if rule.overlap else state


def _turns(
    method: Method,
    step: Tree,
    before: RuleState,
    state: RuleState,
    params: Tree,
    context: Context,
    plan: tuple[Sequence[Flag], Sequence[Flag], Flag],
    first: Flag = False,
) -> tuple[Tree, RuleState]:
    """The exchanges that follow the rule's own `step`, which led from `before` to `state`."""
    (due, early, flush), rule, spread = plan, method.rule, _spread(method, before, params, params)
    # Nested optimizers' axes count too: a vmap over any of them would batch the predicate.
    axes, fragments = axes_within(state), Fragments.of(rule, params)
    # Tables take their step first, in place, so that an idle branch has nothing to do.
    update, center, traffic = rows.settle(step, params, like=step), state.center, state.traffic
    move = before.local.move if rule.overlap else None
    shared, feedback = [*state.shared], [*state.feedback]
    lost = None if first is False else jnp.bool(False)
    for j in range(fragments.count):
        # As under every driver, those that are due commit before those that are flushed.
        ahead = jnp.where(early[j], sum(due) + sum(early[:j]), sum(due[:j]))
        commits = context.round + ahead.astype(jnp.int32)
        turn = Turn(method, spread, axes, fragments, j, dataclasses.replace(context, round=commits))
        whole = Part(update, center, shared[j], feedback[j], traffic, move)
        update, center, shared[j], feedback[j], traffic, move, lost = turn.take(
            whole._replace(lost=lost), step, params, (due[j], early[j], flush), first
        )
    local = method.copies.follow(state.local, step, update, params)
    return update, state._replace(
        tag=state.tag if lost is None else with_verdict(state.tag, lost),
        local=Overlapping(local, move) if rule.overlap else local,
        center=center,
        shared=tuple(shared),
        feedback=tuple(feedback),
        traffic=traffic,
    )


def _alone_or_warming_up(
    method: Method, grads: Tree, state: RuleState, params: Tree, context: Context
) -> tuple[Tree, RuleState]:
    def alone(
        grads: Tree = grads, local: Tree = state.local, context: Context = context
    ) -> tuple[Tree, RuleState]:
        update, local = method.rule.step(local, params, grads, context)
        local = same_dtypes(local, state.local)
        return trees.keep_dtypes(update, params), state._replace(local=local)

    def warm_up() -> tuple[Tree, RuleState]:
        group, spread = Group(method.axes), _spread(method, state, grads, params)._replace(twins=())
        total, _ = sharded_sum.total(None, grads, None, group, spread, jax.random.key(0))
        mean = trees.divide(total, group.size)
        # A noisy optimizer must draw alike on every worker now, and apart afterwards.
        local = trees.map_keys(lambda key: _first_workers_key(key, group), state.local)
        update, new = alone(
            trees.keep_dtypes(mean, grads), local, weights.agreed(context, method.axes)
        )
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
