"""Hogwild: every worker's sparse update lands on the shared model, unaveraged."""

import math

import jax
import jax.numpy as jnp
import optax

from jaxdist.algorithms.local_optimizer import LocalOptimizerRule
from jaxdist.base import arguments, meshes
from jaxdist.base.collectives import DEFAULT_AXIS, AxisName
from jaxdist.base.trees import Count, Leaf, Tree
from jaxdist.freezing import Frozen
from jaxdist.lockstep.transformation import from_rule
from jaxdist.rule import Context, LockFree
from jaxdist.sparse.lazy import lazy
from jaxdist.sparse.rows import is_deferred


class Hogwild(LocalOptimizerRule):
    # x ← x + Σu
    name = "hogwild"
    reduces = "sum"

    def __init__(
        self,
        inner: optax.GradientTransformation,
        sparse_ratio: float | None,
        seed: int,
        path: str,
        atomic: bool,
        merge_every: int | None,
    ) -> None:
        super().__init__(lazy(inner))
        self.seed = arguments.whole_number("seed", seed, minimum=0)
        self.path = arguments.one_of("path", path, ("auto", "native", "replicas"))
        self.atomic = arguments.instance("atomic", atomic, bool)
        self.sparse_ratio, self.merge_every = sparse_ratio, merge_every
        if merge_every is not None:
            arguments.whole_number("merge_every", merge_every)
        if sparse_ratio is not None:
            arguments.number_between("sparse_ratio", sparse_ratio, 0, 1, closed="]")

    def lock_free(self) -> LockFree:
        return LockFree(self.inner, self.path, self.atomic, self.merge_every)

    def key(self, context: Context) -> jax.Array:
        return jax.random.fold_in(
            jax.random.fold_in(jax.random.key(self.seed), context.worker), context.step
        )

    def entries(self, size: int, key: jax.Array) -> jax.Array:
        """floor(ratio · size) distinct entries: one from each stretch of a randomly turned ring."""
        if self.sparse_ratio is None or not size:
            return jnp.arange(size)
        count = max(1, math.floor(round(self.sparse_ratio * size, 6)))
        (length, longer), stretch = divmod(size, count), jnp.arange(count)
        within, turn = jax.random.split(key)
        offsets = jax.random.randint(within, (count,), 0, length + (stretch < longer))
        picks = stretch * length + jnp.minimum(stretch, longer) + offsets
        return (picks - jax.random.randint(turn, (), 0, size)) % size

    def send(self, params: Tree, update: Tree, anchor: Tree, context: Context) -> Tree:
        if self.sparse_ratio is None:
            return update

        def thinned(leaf: Leaf, key: jax.Array) -> Leaf:
            if is_deferred(leaf):
                return leaf
            chosen = jnp.zeros(jnp.size(leaf), bool).at[self.entries(jnp.size(leaf), key)].set(True)
            return jnp.where(
                meshes.typed_as(chosen.reshape(jnp.shape(leaf)), meshes.typed_spec(leaf)), leaf, 0
            )

        leaves, structure = jax.tree.flatten(update, is_leaf=is_deferred)
        keys = jax.random.split(self.key(context), len(leaves))
        return jax.tree.unflatten(structure, map(thinned, leaves, keys))

    def commit(
        self, shared: Tree, center: Tree, total: Tree, count: Count, context: Context
    ) -> tuple[Tree, Tree]:
        return total, shared


def hogwild(
    inner: optax.GradientTransformation,
    *,
    sparse_ratio: float | None = None,
    seed: int = 0,
    path: str = "auto",
    atomic: bool = False,
    merge_every: int | None = None,
    frozen: Frozen | None = None,
    axis_name: AxisName = DEFAULT_AXIS,
) -> optax.GradientTransformationExtraArgs:
    """Has each worker run `lazy(inner)` on its own gradient, and all apply the sum of the updates.

        x ← x + Σ inner(g), on the rows that each g touches

    This is the repeatable form of Hogwild; under `fit`'s asynchronous protocol it runs without
    locks. Tables with `RowSparse` gradients travel as rows.

    Args:
        inner: An optax optimizer that `lazy` accepts.
        sparse_ratio: Updates a dense leaf of n entries at only floor(ratio · n) random ones, one at
            least, drawn anew for each worker and step and not rescaled. This thins conflicts, not
            traffic: the leaf travels whole.
        seed: Seeds those draws.
        path: How the asynchronous protocol runs. "native" threads share host memory through a C++
            kernel. With "replicas", each trains a copy on its device and merges it now and then.
            "auto" is native on a CPU, if the kernel was built.
        atomic: Makes the native path's adds atomic, so that none is lost, at some cost in speed.
        merge_every: Steps between a replica's merges. By default it grows with the tables, and
            shrinks with the number of workers.
        frozen: True for the leaves to leave out, or a function that makes such a mask of the
            parameters, as for `optax.freeze`. They are not updated or sent, and have no state.
        axis_name: The mapped axis or axes that workers lie along, or None for one worker.

    Returns:
        The distributed optimizer.

    Examples:
        >>> import jaxdist, numpy as np, optax
        >>> loss = lambda params, ids: -params["table"][ids].sum()
        >>> params, tx = {"table": np.zeros(3, "float32")}, jaxdist.hogwild(optax.sgd(1.0))
        >>> result = jaxdist.fit(loss, params, tx, np.full(2, 1), steps=1, workers=2, tables="*")
        >>> result.params["table"].tolist()
        [0.0, 2.0, 0.0]

    References:
        Niu, Recht, Ré and Wright, Hogwild!: A Lock-Free Approach to Parallelizing Stochastic
        Gradient Descent, 2011.
    """
    return from_rule(
        Hogwild(inner, sparse_ratio, seed, path, atomic, merge_every),
        axis_name=axis_name,
        frozen=frozen,
    )
