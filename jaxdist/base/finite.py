"""Refusing NaNs and infinities, from the host."""

import math

import jax
import jax.numpy as jnp

from jaxdist.base import trees
from jaxdist.base.trees import Tree

_all_finite = jax.jit(trees.all_finite)


class NonFiniteError(ValueError, FloatingPointError):
    """A gradient or an update was refused, and nothing has changed."""


@jax.jit
def _sum(tree: Tree) -> jax.Array:
    return jnp.abs(sum(trees.widen(x).sum() for x in jax.tree.leaves(tree) if trees.is_float(x)))


def is_finite(tree: Tree) -> bool:
    # A sum is several times quicker, and settles it unless it overflows.
    return math.isfinite(_sum(tree)) or bool(_all_finite(tree))


def check_finite(name: str, tree: Tree) -> None:
    if not is_finite(tree):
        path = next(path for path, x in trees.by_path(tree).items() if not _all_finite(x))
        raise non_finite(f"Leaf {trees.spell(path)} of {name}")


def non_finite(what: str) -> NonFiniteError:
    return NonFiniteError(
        f"{what} is not finite, so nothing was applied. Check the data for NaNs, lower the "
        "learning rate, or skip the batch, as jaxdist.skip_nonfinite does in fit."
    )
