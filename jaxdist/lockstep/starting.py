"""Giving all workers one center, which is where they really start from."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxdist.base import collectives, trees, varying
from jaxdist.base.branching import branch
from jaxdist.base.collectives import Group
from jaxdist.base.trees import Tree

_assured = contextvars.ContextVar("assured", default=False)


@contextlib.contextmanager
def assured() -> Iterator[None]:
    """While tracing, for a caller that has itself made the center and the parameters alike."""
    token = _assured.set(True)
    try:
        yield
    finally:
        _assured.reset(token)


def is_in_doubt() -> bool:
    return not _assured.get()


def first_center(params: Tree, axes: tuple[str, ...]) -> Tree:
    """In `init`. If that runs on all workers at once, it is their mean."""
    center = trees.widen(params)
    if not all(map(collectives.is_bound, axes)):  # unless under a pmap that has no name
        manual = jax.sharding.get_abstract_mesh().manual_axes
        axes = tuple(name for name in manual if axes and "_pmap_" in str(name))
    if not (axes and jax.tree.leaves(center) and is_in_doubt()):
        return center
    group = Group(axes)
    (alike,) = group.agree([center])
    return branch(alike, axes, lambda: center, lambda: trees.divide(group.sum(center), group.size))


def recentered(center: Tree, params: Tree, axes: tuple[str, ...]) -> tuple[Tree, jax.Array]:
    """On the first step, the center for weights loaded after `init`, and whether there is none."""
    same_params, same_center = Group(axes).agree([params, center])
    lost = ~(same_params | same_center)

    def follow(old: jax.Array, given: jax.Array) -> jax.Array:
        new = jnp.where(same_params & (old.astype(given.dtype) != given), given, old)
        # A compiled step cannot raise. This stops the training, and `metrics` says why.
        return jnp.where(lost, jnp.nan, new).astype(old.dtype)

    return varying.vary_like(
        jax.tree.map(follow, center, trees.keep_dtypes(params, params)), center
    ), lost
