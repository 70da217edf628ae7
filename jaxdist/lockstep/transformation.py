"""A rule as an optax transformation: its state, its checks, and which kind of step it takes."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxdist.base import arguments, collectives, trees
from jaxdist.base.abstract import also_abstract
from jaxdist.base.collectives import DEFAULT_AXIS, AxisName, Group
from jaxdist.base.trees import Count, Flag, Tree
from jaxdist.codecs import summing
from jaxdist.codecs.summing import AnyCodec
from jaxdist.copies import Copies
from jaxdist.fragments import Fragments
from jaxdist.freezing import Frozen, freeze
from jaxdist.lockstep import closing, starting, steps, weights, witness
from jaxdist.lockstep.meeting import Method
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rows
from jaxdist.state import (
    Overlapping,
    RuleState,
    Traffic,
    check_unstacked,
    find_states,
    fresh_state,
    make_tag,
    same_types,
)


def from_rule(
    rule: Rule,
    *,
    axis_name: AxisName = DEFAULT_AXIS,
    codec: AnyCodec | None = None,
    frozen: Frozen | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Makes an optax transformation of a `Rule`.

    Its `update` takes two arguments of its own. `flush`, a boolean that all workers agree on,
    makes the step end in an exchange even if none is due. `worker_weight` makes the mean over
    workers a weighted one. Other extra arguments reach the rule. `commit` gets the workers'
    mean of `value`, `grad`, `value_fn` and `obj_fn`.

    Args:
        rule: The algorithm.
        axis_name: The mapped axis or axes that workers lie along, or None for one worker.
        codec: The format of the rule's messages. A rule that overrides `meet` cannot have one.
        frozen: True for the leaves to leave out, or a function that makes such a mask of the
            parameters, as for `optax.freeze`. They are not updated or sent, and have no state.

    Returns:
        A transformation that carries `rule`, so that `fit` can run it under any protocol.

    Examples:
        >>> import jax, jaxdist, numpy as np
        >>> class Descent(jaxdist.Rule):
        ...     def commit(self, shared, center, total, count, context):
        ...         return jax.tree.map(lambda g: -0.5 * g / count, total), shared
        >>> tx, loss = jaxdist.from_rule(Descent()), lambda w, x: ((w - x) ** 2).mean()
        >>> float(jaxdist.fit(loss, 0.0, tx, np.full(8, 3.0), steps=1, workers=2).params)
        3.0
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be an instance of a jaxdist.Rule, but got {rule!r}.")
    arguments.whole_number("warmup_steps", rule.warmup_steps, minimum=0)
    arguments.whole_number("fragments", rule.fragments)
    arguments.instance("split_leaves", rule.split_leaves, bool)
    arguments.one_of("reduces", rule.reduces, ("mean", "sum"))
    if rule.sync_every is not None:
        arguments.whole_number("sync_every", rule.sync_every)
    elif rule.warmup_steps or rule.fragments > 1:
        raise ValueError(f"{rule.name} has a warm-up or fragments, so it must set sync_every.")
    if arguments.whole_number("overlap", rule.overlap, minimum=0) > (rule.sync_every or 0):
        raise ValueError(
            f"overlap={rule.overlap} is more than sync_every={rule.sync_every}, so an exchange "
            "would start before the last has ended. Lower overlap, or raise sync_every."
        )
    codec = summing.checked(codec)
    if codec is not None and rule.meets:
        raise ValueError(
            f"{rule.name} overrides meet, so its messages are not amounts to add up, and error "
            "feedback would corrupt them. Leave codec out."
        )
    driver = Lockstep(rule, collectives.axis_names(axis_name), codec)
    tx = optax.GradientTransformationExtraArgs(also_abstract(driver.init), driver.update)
    return freeze(tx, frozen)


def driver_of(tx: optax.GradientTransformation) -> object:
    """The object behind one of jaxdist's transformations, or None."""
    return getattr(tx.update, "__self__", None)


def with_flush(extra: dict[str, Tree], flush: Flag, inner_state: Tree) -> dict[str, Tree]:
    """Passes `flush` on to an inner optimizer only if it has jaxdist state to flush."""
    return {**extra, "flush": flush} if flush is not False and find_states(inner_state) else extra


class Lockstep(Method):
    def init(self, params: Tree) -> RuleState:
        trees.check_parameters(params)
        center = None if self.rule.sync_every is None else starting.first_center(params, self.axes)
        parts = Fragments.of(self.rule, params).split(params if center is None else center)
        local = self.rule.init_local(params)
        holds_back = self.codec is not None or center is not None
        state = RuleState(
            tag=make_tag(self.rule.name, self.axes, holds_back and self.rule.reduces == "sum"),
            step=jnp.zeros((), jnp.int32),
            local=Overlapping(local, trees.wide_zeros(params)) if self.rule.overlap else local,
            center=center,
            shared=tuple(self.rule.init_shared(part) for part in parts),
            feedback=tuple(summing.init(self.codec, part) for part in parts),
            traffic=Traffic.of(),
        )
        return self._outline(state) if trees.is_placeholder(params) else fresh_state(state, params)

    def _outline(self, state: RuleState) -> RuleState:
        """With one leaf in place of each part whose structure depends on the parameters'."""
        if self.rule.fragments > 1:
            return state._replace(shared=state.step, feedback=state.step)  # type: ignore[arg-type]
        if (sample := summing.init(self.codec, jnp.zeros(1))) is None:
            return state
        outline = sample._replace(residual=state.feedback[0].residual, codec=state.step)  # type: ignore[arg-type]
        return state._replace(feedback=(outline,))

    def update(
        self,
        updates: Tree,
        state: RuleState,
        params: Tree | None = None,
        *,
        flush: Flag = False,
        worker_weight: ArrayLike | None = None,
        **extra: Tree,
    ) -> tuple[Tree, RuleState]:
        if closing.is_asked(state):
            return closing.answer(self, updates, state, params)
        grads = updates
        self._check(grads, state, params, Group(self.axes))
        extra = with_flush(extra, flush, (state.local, state.shared))
        context = self._context(state, state.step + 1, extra)
        dtypes = tuple(map(trees.dtype_of, jax.tree.leaves(grads, rows.is_deferred)))
        context = dataclasses.replace(context, dtypes=dtypes)
        method = self._with_copies(self.rule, state, params, grads, context)
        if worker_weight is not None:
            weight = weights.checked(worker_weight)
            context = weights.weighed(self.rule, self.axes, state, context, weight)
            grads = weights.silenced(grads, weight)
        if self.rule.sync_every is None:
            update, new = steps.together(method, grads, state, params, context)
        else:
            update, new = steps.periodic(method, grads, state, params, context, flush)
        update = trees.keep_dtypes(update, grads if params is None else params)
        return witness.noted(update, same_types(new._replace(step=state.step + 1), state))

    def close(self, state: RuleState, params: Tree, extra: dict[str, Tree]) -> tuple[Tree, Tree]:
        context, rule = self._context(state, state.step, extra), self.rule
        method = self._with_copies(
            rule.map_inner(closing.instead_of_step), state, params, params, context
        )
        update, new = steps.closing(method, state, params, context)
        return witness.noted(trees.keep_dtypes(update, params), same_types(new, state))

    def _with_copies(
        self, rule: Rule, state: RuleState, params: Tree, grads: Tree, context: Context
    ) -> Method:
        local = state.local.own if rule.overlap else state.local
        return Method(
            rule, self.axes, self.codec, Copies.of(self.rule, local, params, grads, context)
        )

    def _context(self, state: RuleState, step: Count, extra: dict[str, Tree]) -> Context:
        group, commits = Group(self.axes), state.traffic.exchanges[0].astype(jnp.int32)
        commits = jnp.maximum(0, commits - jnp.minimum(state.step, self.rule.warmup_steps))
        return Context(step, group.index(), group.size, extra, commits)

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
        if isinstance(params, optax.LookaheadParams) and not isinstance(grads, type(params)):
            raise ValueError(
                f"{self.rule.name} cannot hold optax.lookahead, whose parameters are not shaped "
                "like their gradients. Put it around the method: lookahead(synchronous(...))."
            )
        if params is not None:
            trees.check_same_shapes("the gradients", grads, "params", params)
        if self.codec is not None and self.rule.sync_every is None:
            rows.refuse_codec(grads)
            residual = state.feedback[0].residual
            trees.check_same_shapes("the gradients", grads, "the tree given to init", residual)
        group.check_not_summed(grads, params)
