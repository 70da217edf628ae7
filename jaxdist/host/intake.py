"""Checking and taking over the values that threads hand in."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import arguments, trees
from jaxdist.codecs.base import Codec
from jaxdist.sparse.rows import is_deferred
from jaxdist.trees import Tree

_all_finite = jax.jit(trees.all_finite)


class NonFiniteError(ValueError, FloatingPointError):
    """A gradient or an update was refused, and nothing has changed."""


def device_for(worker: int) -> Any:
    devices = jax.local_devices()
    return devices[worker % len(devices)]


def check_worker_id(worker_id: int, workers: int) -> None:
    if arguments.whole_number("worker_id", worker_id, minimum=0) >= workers:
        raise ValueError(f"worker_id must be below workers={workers}, but got {worker_id}.")


def check_codec(codec: Any) -> None:
    if not isinstance(codec, Codec):
        raise ValueError(
            f"The codec must be a jaxdist.codecs.Codec, but got {codec!r}. power_sgd needs two "
            "all-reduces, so it runs only in lockstep; here, use quantize, top_k or threshold."
        )


def to_device(tree: Tree, device: Any) -> Tree:
    """`tree` on `device`. NumPy arrays are copied, since JAX may alias what their owner reuses."""

    def move(leaf: Any) -> jax.Array:
        if isinstance(leaf, jax.Array) and leaf.committed and leaf.devices() == {device}:
            return leaf
        return jax.device_put(leaf.copy() if isinstance(leaf, np.ndarray) else leaf, device)

    return jax.tree.map(move, tree)


def copy_to(tree: Tree, device: Any) -> Tree:
    """A copy that may be donated."""
    return _copy(to_device(tree, device))


@jax.jit
def _copy(tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf.copy(), trees.keep_dtypes(tree, tree))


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


def checked(name: str, tree: Tree, like: Tree, device: Any) -> Tree:
    """`tree` on `device` in the containers of `like`, if it has its shapes and is finite."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_deferred)
    twins = jax.tree.leaves(like)
    wanted: Any = jax.tree.structure(like)
    if wanted != structure or any(
        np.shape(x) != y.shape for x, y in zip(leaves, twins, strict=True)
    ):
        trees.check_same_shapes(name, tree, "the parameters", like)
        found = trees.by_path(tree, is_deferred)
        tree = trees.map_with_path(lambda path, _: found[path], like)
    trees.check_floats(name, tree)
    tree = to_device(tree, device)
    check_finite(name, tree)
    return tree


def shapes_of(params: Tree) -> Tree:
    trees.check_parameters(params)
    return jax.eval_shape(lambda params: trees.keep_dtypes(params, params), params)
