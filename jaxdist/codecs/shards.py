"""One codec state for leaves that are encoded shard by shard."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh
from jax.sharding import PartitionSpec as P

from jaxdist.base import meshes, trees
from jaxdist.base.trees import Tree
from jaxdist.codecs import feedback
from jaxdist.codecs.base import Codec
from jaxdist.codecs.feedback import Feedback, with_filled_leaves


def can_cut(codec: Codec, size: int, spec: P, mesh: Mesh | AbstractMesh) -> bool:
    """State that grows with the leaf cannot be kept for its shards."""
    count = math.prod(mesh.shape[axis] for axis in meshes.axes_in(spec))
    return jax.eval_shape(lambda: codec.init(size)) == jax.eval_shape(
        lambda: codec.init(size // count)
    )


def merged(
    codec: Codec,
    before: Feedback,
    residuals: Sequence[jax.Array],
    states: Sequence[Tree],
    clipped: Sequence[jax.Array],
) -> Feedback:
    """`states`, one a leaf, and the norms that were `clipped` have a leading axis of shards."""
    state = before._replace(residual=with_filled_leaves(before.residual, residuals))
    if state.clipped_norm is not None:
        norm = functools.reduce(jnp.hypot, jnp.concatenate(clipped), state.clipped_norm)
        state = state._replace(clipped_norm=norm)
    report = functools.partial(_report, codec)
    state = feedback.with_figures(state._replace(codec=tuple(states)), report)
    return state._replace(codec=tuple(map(codec.merge, states)))


def _report(codec: Codec, by_shard: Tree) -> dict[str, jax.Array]:
    figures = (
        jax.vmap(codec.report)(by_shard) if jax.tree.leaves(by_shard) else codec.report(by_shard)
    )
    return {name: jnp.mean(x) if trees.is_float(x) else jnp.sum(x) for name, x in figures.items()}
