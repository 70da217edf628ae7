"""Checking the values that threads hand in."""

import jax
import numpy as np

from jaxdist.base import arguments, devices, finite, trees
from jaxdist.base.trees import Tree
from jaxdist.codecs.base import Codec
from jaxdist.sparse.rows import is_deferred


def check_worker_id(worker_id: int, workers: int) -> None:
    if arguments.whole_number("worker_id", worker_id, minimum=0) >= workers:
        raise ValueError(f"worker_id must be below workers={workers}, but got {worker_id}.")


def host_codec(codec: object) -> Codec:
    if not isinstance(codec, Codec):
        raise ValueError(
            f"The codec must be a jaxdist.codecs.Codec, but got {codec!r}. power_sgd needs two "
            "all-reduces, so it runs only in lockstep; here, use quantize, top_k or threshold."
        )
    return codec


def checked(name: str, tree: Tree, like: Tree, device: jax.Device) -> Tree:
    """`tree` on `device` in the containers of `like`, if it has its shapes and is finite."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_deferred)
    twins, wanted = jax.tree.flatten(like)
    if (structure, [*map(np.shape, leaves)]) != (wanted, [twin.shape for twin in twins]):
        trees.check_same_shapes(name, tree, "the parameters", like)
        found = trees.by_path(tree, is_deferred)
        tree = trees.map_with_path(lambda path, _: found[path], like)
    trees.check_floats(name, tree)
    # Committing an array to the device that it is on would cost more than the rest of a small push.
    if not all(isinstance(x, jax.Array) and x.devices() == {device} for x in leaves):
        tree = devices.to_device(tree, device)
    finite.check_finite(name, tree)
    return tree
