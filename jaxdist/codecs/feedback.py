"""Error feedback: what a message leaves out is kept, and goes into the next one."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxdist.base import counters, trees
from jaxdist.base.trees import Leaf, Tree

_MOST = float(np.finfo(np.float32).max)


class Feedback(NamedTuple):
    """One worker's state of a codec.

    Attributes:
        residual: What has been put in, but neither sent nor clipped.
        codec: The codec's own state for each leaf that has entries.
        clipped_norm: The root of the summed squares of all that was clipped; None if nothing is.
        means: Figures about the latest message.
        totals: Counters, as uint32 pairs.
    """

    residual: Tree
    codec: tuple[Tree, ...]
    clipped_norm: jax.Array | None
    means: dict[str, jax.Array]
    totals: dict[str, jax.Array]


def filled_leaves(tree: Tree) -> list[Leaf]:
    return [leaf for leaf in jax.tree.leaves(tree) if np.size(leaf)]


def with_filled_leaves(tree: Tree, leaves: Sequence[jax.Array]) -> Tree:
    """`tree` with `leaves`, reshaped, in place of those that have entries."""
    new = iter(leaves)
    return jax.tree.map(lambda x: next(new).reshape(np.shape(x)) if np.size(x) else x, tree)


def start(like: Tree, states: Sequence[Tree]) -> Feedback:
    for path, leaf in trees.by_path(like).items():
        if jnp.issubdtype(trees.dtype_of(leaf), jnp.complexfloating):
            raise TypeError(f"Leaf {trees.spell(path)} is complex. Train it without a codec.")
    return Feedback(trees.wide_zeros(like), tuple(states), None, {}, {})


def put_in(feedback: Feedback, tree: Tree) -> tuple[list[jax.Array], jax.Array]:
    """Returns the leaves that now wait to be sent, and whether `tree` was not finite."""
    leaves = zip(filled_leaves(feedback.residual), filled_leaves(tree), strict=True)
    pairs = [added(residual, value) for residual, value in leaves]
    return [pending for pending, _ in pairs], jnp.array([bad for _, bad in pairs]).any()


@jax.jit  # traced once for each shape
def added(residual: jax.Array, value: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Returns the sum, and whether `value` was not finite.

    A bad entry stays out of the residual. The flag travels, and `spoil` shows it to everyone.
    """
    value = jnp.asarray(value, residual.dtype)
    pending = jnp.clip(residual + jnp.where(jnp.abs(value) <= _MOST, value, 0), -_MOST, _MOST)
    # On CPU, XLA makes one kernel of a reduction of several arrays, and up to six of `all`.
    bounds = (value <= _MOST, value >= -_MOST)
    below, above = lax.reduce(bounds, (True, True), _both_hold, range(value.ndim))
    return pending, ~(below & above)


def _both_hold(left: Tree, right: Tree) -> Tree:
    return jax.tree.map(jnp.logical_and, left, right)


def spoil(tree: Tree, spoiled: jax.Array) -> Tree:
    return jax.tree.map(lambda x: jnp.where(spoiled, jnp.nan, x), tree)


def clip(unsent: jax.Array, limit: jax.Array | None, decay: float) -> tuple[jax.Array, jax.Array]:
    """Returns `decay` of what is within `limit`, and the norm of the rest."""
    if limit is None and decay == 1:
        return unsent, jnp.zeros((), jnp.float32)
    kept = decay * (unsent if limit is None else jnp.clip(unsent, -limit, limit))
    return kept, _norm(unsent - kept, jnp.abs(unsent).max()).astype(jnp.float32)


def _norm(values: jax.Array, bound: jax.Array) -> jax.Array:
    # In this unit the squares, and its own reciprocal, stay within float32.
    unit = jnp.clip(bound, 1e-30, 1e30)
    return unit * jnp.linalg.norm(values / unit)


def norm_of(tree: Tree) -> jax.Array:
    """Right also where the squares would overflow."""
    sizes = [jnp.abs(trees.widen(leaf)) for leaf in filled_leaves(tree)]
    norms = jnp.array([0.0, *(_norm(x.ravel(), x.max()) for x in sizes)])
    return _norm(norms, norms.max())


def keep(
    feedback: Feedback, unsent: Sequence[jax.Array], lost: Sequence[jax.Array] = ()
) -> Feedback:
    """Stores what was not sent. `lost` has arrays of the norms that `clip` returned."""
    norm = feedback.clipped_norm
    if norm is not None and lost:
        norms = jnp.hstack(lost)
        norm = jnp.hypot(norm, _norm(norms, norms.max()))
    return feedback._replace(
        residual=with_filled_leaves(feedback.residual, unsent), clipped_norm=norm
    )


def with_figures(feedback: Feedback, report: Callable[[Tree], Mapping[str, ArrayLike]]) -> Feedback:
    """Merges what the codec reports about each leaf, as vectors: a chain is slow to compile."""
    sizes = [leaf.size for leaf in filled_leaves(feedback.residual)]
    reported = collections.defaultdict(list)
    for size, state in zip(sizes, feedback.codec, strict=True):
        for name, figure in report(state).items():
            reported[name].append((figure, size / sum(sizes)))
    means, totals = {}, dict(feedback.totals)
    for name, pairs in reported.items():
        figures, shares = (jnp.array(column) for column in zip(*pairs, strict=True))
        if trees.is_float(figures):
            means[name] = (figures * shares).sum().astype(jnp.float32)
        else:
            amounts = figures.astype(jnp.uint32)
            running = jnp.cumsum(amounts, dtype=jnp.uint32)
            carries = (running < amounts).sum(dtype=jnp.uint32) * counters.of(2**32)
            totals[name] = counters.add(totals.get(name, counters.of(0)), running[-1]) + carries
    return feedback._replace(means=means, totals=totals)
