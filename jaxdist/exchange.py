"""The exchange of one fragment, as four pure functions. A driver decides when and where they run.

    worker                 the center's owner                  worker
    offer  ── message ──>  absorb, for each; then close  ──>   adopt

They know no lock, axis, device or counter.
"""

import jax
import optax
from jax.typing import ArrayLike

from jaxdist.base import trees
from jaxdist.base.trees import Count, Flag, Leaf, Tree
from jaxdist.codecs import wire
from jaxdist.codecs.base import Codec
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rows
from jaxdist.state import same_dtypes


def offer(
    rule: Rule,
    codec: Codec | None,
    params: Tree,
    update: Tree,
    anchor: Tree,
    feedback: Tree,
    context: Context,
) -> tuple[Tree, Tree]:
    """Returns the worker's message, encoded if there is a `codec`, and its new `feedback`."""
    message = rule.send(params, update, anchor, context)
    if codec is None:
        return message, feedback
    rows.refuse_codec(message)
    return wire.encode(codec, message, feedback, wire.key_for(context.step, context.worker))


def absorb(
    rule: Rule, center: Tree, total: Tree, message: Tree, weight: ArrayLike | None, context: Context
) -> tuple[Tree, Tree]:
    """Returns `total` + `weight` · a decoded message's contribution, and the contribution.

    None stands for an empty total, and for a weight of 1.
    """
    share = contribution = rule.meet(center, message, context)
    if weight is not None:
        share = trees.scale(trees.widen(share), weight)
    if total is not None:
        share = jax.tree.map(_add, *trees.widen((total, share)), is_leaf=rows.is_deferred)
    return share, contribution


def close(
    rule: Rule,
    center: Tree,
    shared: Tree,
    total: Tree,
    count: Count,
    context: Context,
    *,
    mean_weight: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    early: Flag = False,
) -> tuple[Tree, Tree]:
    """Returns the center's change and the new `shared`, from the `total` of `count` contributions.

    Weights only share out the mean, so they are divided out. `scale` shrinks the step itself.
    `early` says that this is a closing exchange, for which the fragment is not due.
    """
    total = trees.widen(total)
    if mean_weight is not None:
        total = trees.divide(total, mean_weight)
    result = rule.commit(shared, center, total, count, context)
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"{rule.name}.commit must return (change, shared), not a {type(result).__name__}."
        )
    change, new = result[0], same_dtypes(result[1], shared)
    if early is not False and rule.commits_early:
        sooner = trees.keep_dtypes(
            rule.commit_early(shared, center, total, count, context), (change, new)
        )
        change, new = optax.tree.where(early, sooner, (change, new))
    return change if scale is None else trees.scale(change, scale), new


def adopt(
    rule: Rule, params: Tree, update: Tree, contribution: Tree, center: Tree, context: Context
) -> Tree:
    """Returns the update that takes the worker on from the `params` that it offered."""
    return rule.receive(params, update, contribution, center, context)


def _add(old: Leaf, new: Leaf) -> Leaf:
    if rows.is_deferred(old):
        return rows.concatenate([old, new]) if rows.is_deferred(new) else new + old
    return old + new
