"""The driver that turns a rule into an optax transformation, with workers in lockstep."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist import arguments, collectives, trees
from jaxdist.codecs import exchange, wire
from jaxdist.codecs.exchange import AnyCodec
from jaxdist.collectives import DEFAULT_AXIS, AxisName, Group
from jaxdist.fragments import Fragments
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rows
from jaxdist.sparse.merging import sum_over
from jaxdist.state import (
    RuleState,
    Traffic,
    axes_within,
    check_unstacked,
    find_states,
    fresh_state,
    make_tag,
    same_types,
)
from jaxdist.trees import Tree


def from_rule(
    rule: Rule, *, axis_name: AxisName = DEFAULT_AXIS, codec: AnyCodec | None = None
) -> optax.GradientTransformationExtraArgs:
    """Makes an optax transformation of a `Rule`.

    Its `update` takes one argument of its own, `flush`: a boolean, the same on every worker, that
    makes the step end in an exchange even if none is due. Other extra arguments reach the rule.

    Args:
        rule: The algorithm.
        axis_name: The mapped axis or axes that workers lie along, or None for one worker.
        codec: The format of the rule's messages. A rule that overrides `meet` cannot have one.

    Returns:
        A transformation that carries `rule`, so that `fit` can run it under any protocol.
    """
    driver = Lockstep(rule, collectives.axis_names(axis_name), codec)
    return optax.GradientTransformationExtraArgs(driver.init, driver.update)


def driver_of(tx: optax.GradientTransformation) -> Any:
    """The object behind one of jaxdist's transformations, or None."""
    return getattr(tx.update, "__self__", None)


def with_flush(extra: dict[str, Any], flush: Any, inner_state: Tree) -> dict[str, Any]:
    """Passes `flush` on to an inner optimizer only if it has jaxdist state to flush."""
    return {**extra, "flush": flush} if flush is not False and find_states(inner_state) else extra


class _Part(NamedTuple):
    """What an exchange changes of one fragment."""

    update: Tree
    center: Tree
    shared: Tree
    feedback: Tree
    traffic: Traffic


@dataclasses.dataclass(frozen=True, eq=False)
class Lockstep:
    rule: Rule
    axes: tuple[str, ...]
    codec: AnyCodec | None

    def __post_init__(self) -> None:
        rule = self.rule
        if not isinstance(rule, Rule):
            raise TypeError(f"rule must be an instance of a jaxdist.Rule, but got {rule!r}.")
        arguments.whole_number("warmup_steps", rule.warmup_steps, minimum=0)
        arguments.whole_number("fragments", rule.fragments)
        if rule.sync_every is not None:
            arguments.whole_number("sync_every", rule.sync_every)
        elif rule.warmup_steps or rule.fragments > 1:
            raise ValueError(f"{rule.name} has a warm-up or fragments, so it must set sync_every.")
        exchange.check(self.codec)
        if self.codec is not None and type(rule).meet is not Rule.meet:
            raise ValueError(
                f"{rule.name} overrides meet, so its messages are not amounts to add up, and error "
                "feedback would corrupt them. Leave codec out."
            )

    def init(self, params: Tree) -> RuleState:
        trees.check_parameters(params)
        center = None if self.rule.sync_every is None else trees.widen(params)
        parts = Fragments(params, self.rule.fragments).split(params if center is None else center)
        state = RuleState(
            tag=make_tag(self.rule.name, self.axes),
            step=jnp.zeros((), jnp.int32),
            local=self.rule.init_local(params),
            center=center,
            shared=tuple(self.rule.init_shared(part) for part in parts),
            feedback=tuple(exchange.init(self.codec, part) for part in parts),
            traffic=Traffic.of(),
        )
        return fresh_state(state, params)

    def update(
        self,
        updates: Tree,
        state: RuleState,
        params: Tree | None = None,
        *,
        flush: Any = False,
        **extra: Any,
    ) -> tuple[Tree, RuleState]:
        grads, group = updates, Group(self.axes)
        self._check(grads, state, params, group)
        extra = with_flush(extra, flush, (state.local, state.shared))
        context = Context(state.step + 1, group.index(), group.size, extra)
        if self.rule.sync_every is None:
            update, new = self._step_together(grads, state, params, context)
        else:
            update, new = self._step_apart(grads, state, params, context, flush)
        update = trees.keep_dtypes(update, grads if params is None else params)
        return update, same_types(new._replace(step=context.step), state)

    def _check(self, grads: Tree, state: RuleState, params: Tree | None, group: Group) -> None:
        check_unstacked(state, RuleState, self.rule.name)
        trees.check_floats("the gradients", grads)
        self.rule.check(group.size, lockstep=True)
        if self.rule.sync_every is not None:
            if params is None:
                raise ValueError(
                    f"{self.rule.name} needs the worker's parameters, but params is None. "
                    "Call update(grads, state, params)."
                )
            trees.check_same_shapes("params", params, "the tree given to init", state.center)
        if params is not None:
            trees.check_same_shapes("the gradients", grads, "params", params)
        if self.codec is not None and self.rule.sync_every is None:
            rows.refuse_codec(grads)
            residual = state.feedback[0].residual
            trees.check_same_shapes("the gradients", grads, "the tree given to init", residual)
        group.check_not_summed(grads, params)

    def _step_together(
        self, grads: Tree, state: RuleState, params: Tree, context: Context
    ) -> tuple[Tree, RuleState]:
        update, local = self.rule.step(state.local, params, grads, context)
        part = _Part(update, params, state.shared[0], state.feedback[0], state.traffic)
        _, change, part = self._commit(part, params, context)
        return change, state._replace(
            local=local, shared=(part.shared,), feedback=(part.feedback,), traffic=part.traffic
        )

    def _step_apart(
        self, grads: Tree, state: RuleState, params: Tree, context: Context, flush: Any
    ) -> tuple[Tree, RuleState]:
        # Nested optimizers' axes count too: a vmap over any of them would batch the predicate.
        axes = axes_within(state)
        if self.rule.warmup_steps:
            update, state = self._step_or_warm_up(grads, state, params, context, axes)
        else:
            update, local = self.rule.step(state.local, params, grads, context)
            state = state._replace(local=local)

        fragments = Fragments(params, self.rule.fragments)
        update = trees.keep_dtypes(update, params)
        traffic, parts = state.traffic, []
        for j in range(fragments.count):
            own, center, x = (fragments.part(tree, j) for tree in (update, state.center, params))
            part = _Part(own, center, state.shared[j], state.feedback[j], traffic)
            parts.append(self._exchange_if_due(j, part, x, context, flush, axes))
            traffic = parts[-1].traffic
        return fragments.join([part.update for part in parts]), state._replace(
            center=fragments.join([part.center for part in parts]),
            shared=tuple(part.shared for part in parts),
            feedback=tuple(part.feedback for part in parts),
            traffic=traffic,
        )

    def _step_or_warm_up(
        self, grads: Tree, state: RuleState, params: Tree, context: Context, axes: tuple[str, ...]
    ) -> tuple[Tree, RuleState]:
        def warm_up() -> tuple[Tree, RuleState]:
            group = Group(self.axes)
            mean = trees.divide(sum_over(group, grads), group.size)
            # A noisy optimizer must draw alike on every worker now, and apart afterwards.
            local = trees.map_keys(lambda key: _first_workers_key(key, group), state.local)
            update, new = step(trees.keep_dtypes(mean, grads), local)
            return update, new._replace(
                local=trees.own_keys(new.local, context.worker),
                center=trees.widen(optax.apply_updates(params, update)),
                traffic=state.traffic.after_exchange(group.sent, group.received),
            )

        def step(grads: Tree, local: Tree) -> tuple[Tree, RuleState]:
            update, local = self.rule.step(local, params, grads, context)
            local = trees.keep_dtypes(local, state.local)
            return trees.keep_dtypes(update, params), state._replace(local=local)

        together, alone = warm_up, lambda: step(grads, state.local)
        if rows.sparse_paths(grads):  # a mean has more rows than one worker's gradient
            together, alone = rows.with_equal_rows(together, alone)
        return collectives.branch(context.step <= self.rule.warmup_steps, axes, together, alone)

    def _exchange_if_due(
        self,
        fragment: int,
        part: _Part,
        params: Tree,
        context: Context,
        flush: Any,
        axes: tuple[str, ...],
    ) -> _Part:
        due = self.rule.due(context.step, fragment)
        early = False if flush is False else flush & ~due & (context.step > self.rule.warmup_steps)

        # Tables take their step first, in place, so that the idle branch has nothing to do.
        idle = part._replace(update=rows.settle(part.update, params, like=part.update))

        def exchanged() -> _Part:
            start, update = rows.unsettle(idle.update, part.update, params)
            x, update = start, trees.widen(update)
            if early is not False:
                # An early exchange comes after the step, so that the step's work is in it.
                taken = jax.tree.map(lambda u: jnp.where(early, u, 0), update)
                x, update = optax.apply_updates(x, taken), trees.subtract(update, taken)
            contribution, change, new = self._commit(part._replace(update=update), x, context)
            center = optax.apply_updates(part.center, change)
            update = self.rule.receive(x, update, contribution, center, context)
            if early is not False:
                update = optax.tree.add(update, taken)
            update = rows.settle(update, start, like=part.update)
            return trees.keep_dtypes(new._replace(update=update, center=center), idle)

        return collectives.branch(due | early, axes, exchanged, lambda: idle)

    def _commit(self, part: _Part, params: Tree, context: Context) -> tuple[Tree, Tree, _Part]:
        """Returns this worker's contribution, the center's change, and the new shared state."""
        group = Group(self.axes)
        message = self.rule.send(params, part.update, part.center, context)
        contribution = self.rule.meet(part.center, message, context)
        if contribution is not message:  # else XLA recomputes it from a copy of the old center
            contribution = jax.lax.optimization_barrier(contribution)
        if self.codec is None:
            total = sum_over(group, contribution)
        else:
            key = wire.key_for(context.step, context.worker)
            total, feedback = exchange.total(self.codec, contribution, part.feedback, group, key)
            part = part._replace(feedback=feedback)
        change, shared = self.rule.commit(part.shared, part.center, total, group.size, context)
        traffic = part.traffic.after_exchange(group.sent, group.received)
        return contribution, change, part._replace(shared=shared, traffic=traffic)


def _first_workers_key(key: jax.Array, group: Group) -> jax.Array:
    data = group.gather(jax.random.key_data(key))[0]
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key))
