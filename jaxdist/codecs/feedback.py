"""Error feedback: what a message leaves out is kept, and goes into the next one."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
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
    """Returns the leaves that now wait to be sent, and whether `tree` was not finite.

    A bad entry stays out of the residual. The flag travels, and `spoil` shows it to everyone.
    """
    pending, sound = [], []
    for residual, value in zip(filled_leaves(feedback.residual), filled_leaves(tree), strict=True):
        value = jnp.asarray(value, residual.dtype)
        fits = jnp.abs(value) <= _MOST
        pending.append(jnp.clip(residual + jnp.where(fits, value, 0), -_MOST, _MOST))
        sound.append(fits.all())
    return pending, ~jnp.all(jnp.array(sound))


def spoil(tree: Tree, spoiled: jax.Array) -> Tree:
    return jax.tree.map(lambda x: jnp.where(spoiled, jnp.nan, x), tree)


def keep(
    feedback: Feedback, unsent: Sequence[jax.Array], limits: Sequence[jax.Array | None] = ()
) -> Feedback:
    """Stores what was not sent, clipped to each leaf's limit if it has one."""
    kept, norm = list(unsent), feedback.clipped_norm
    for i, limit in enumerate(limits):
        if limit is not None and norm is not None:
            kept[i] = jnp.clip(unsent[i], -limit, limit)
            # In this unit the squares, and its own reciprocal, stay within float32.
            unit = jnp.clip(jnp.abs(unsent[i]).max(), 1e-30, 1e30)
            lost = unit * jnp.linalg.norm((unsent[i] - kept[i]) / unit)
            norm = jnp.hypot(norm, lost.astype(norm.dtype))
    return feedback._replace(
        residual=with_filled_leaves(feedback.residual, kept), clipped_norm=norm
    )


def with_figures(feedback: Feedback, report: Callable[[Tree], Mapping[str, ArrayLike]]) -> Feedback:
    """Merges what the codec reports about each leaf."""
    sizes = [leaf.size for leaf in filled_leaves(feedback.residual)]
    means: dict[str, Leaf] = {}
    totals = dict(feedback.totals)
    for size, state in zip(sizes, feedback.codec, strict=True):
        for name, figure in report(state).items():
            if trees.is_float(figure):
                means[name] = means.get(name, 0) + jnp.float32(figure) * (size / sum(sizes))
            else:
                totals[name] = counters.add(totals.get(name, counters.of(0)), jnp.asarray(figure))
    return feedback._replace(means=means, totals=totals)
