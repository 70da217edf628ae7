"""One exchange in lockstep: a collective sum, after which every worker closes the round itself."""

import dataclasses
from typing import NamedTuple

import jax

from jaxdist import exchange
from jaxdist.base import varying
from jaxdist.base.collectives import Group
from jaxdist.base.shards import Spread
from jaxdist.base.trees import Flag, Tree
from jaxdist.codecs import wire
from jaxdist.codecs.summing import AnyCodec
from jaxdist.copies import Copies
from jaxdist.lockstep import sharded_sum, weights
from jaxdist.rule import Context, Rule
from jaxdist.state import Traffic, find_states


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    rule: Rule
    axes: tuple[str, ...]
    codec: AnyCodec | None
    copies: Copies = dataclasses.field(default_factory=lambda: Copies({}))


class Part(NamedTuple):
    """What an exchange changes of one fragment."""

    update: Tree
    center: Tree
    shared: Tree
    feedback: Tree
    traffic: Traffic
    move: Tree = None  # what the worker has yet to make of the latest exchange, with an overlap
    lost: Tree = None  # whether the workers have no center in common, if that is in doubt


def meet(
    method: Method, spread: Spread, part: Part, params: Tree, context: Context, early: Flag = False
) -> tuple[Tree, Tree, Part]:
    """Returns this worker's contribution, the center's change, and `part` with its new state."""
    rule, group, feedback = method.rule, Group(method.axes), part.feedback
    # The sum applies the codec, since low-rank factors and shards need collectives of their own.
    message, _ = exchange.offer(rule, None, params, part.update, part.center, None, context)
    _, contribution = exchange.absorb(rule, part.center, None, message, None, context)
    if context.share is not None and not rule.weighs_itself:
        contribution = weights.scaled(contribution, context.share)
    if rule.meets:  # else XLA recomputes it from a copy of the old center
        contribution = jax.lax.optimization_barrier(contribution)
    key = wire.key_for(context.step, context.worker)
    total, feedback = sharded_sum.total(method.codec, contribution, feedback, group, spread, key)
    if find_states(part.shared):  # which would take a sum for autodiff's, and refuse it
        total = varying.vary_with(total, contribution)
    context = weights.agreed(context, method.axes)
    change, shared = exchange.close(
        rule, part.center, part.shared, total, group.size, context, early=early
    )
    traffic = part.traffic.after_exchange(group.sent, group.received)
    return contribution, change, part._replace(shared=shared, feedback=feedback, traffic=traffic)
