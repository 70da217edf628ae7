"""Taking one branch on all workers, without running the other and without communicating."""

from collections.abc import Callable

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jaxdist.base import collectives, varying
from jaxdist.base.trees import Tree


def branch(
    predicate: ArrayLike,
    names: tuple[str, ...],
    if_true: Callable[[], Tree],
    if_false: Callable[[], Tree],
) -> Tree:
    """`lax.cond` on a predicate that all workers along `names` agree on.

    Only the branch taken runs, also under `vmap`, and the branches may differ in varying type.
    """
    manual = jax.sharding.get_abstract_mesh().manual_axes
    # vmap would turn a batched cond into a select, which runs both branches.
    for name in collectives.vmapped_among(collectives.real_names(names)):
        if not manual and jax.typeof(predicate).sharding.mesh.size > 1:
            predicate = _any_one(lax.all_gather(predicate, name))
        elif jax.sharding.get_abstract_mesh().explicit_axes:  # where jax 0.12 cannot lower pmax
            predicate = lax.all_gather(predicate, name).max(0)
        else:
            predicate = lax.pmax(predicate, name)
    if not any(map(varying.is_tracked, manual)):
        return lax.cond(predicate, if_true, if_false)

    types = [jax.eval_shape(if_true), jax.eval_shape(if_false)]

    def widest(fn: Callable[[], Tree]) -> Callable[[], Tree]:
        return lambda: jax.tree.map(lambda x, *twins: varying.vary_with(x, twins), fn(), *types)

    return lax.cond(predicate, widest(if_true), widest(if_false))


@jax.custom_batching.custom_vmap
def _any_one(equal: jax.Array) -> jax.Array:
    """One of the `equal` values along the last axis: on each device, one that it holds."""
    read = custom_partitioning(lambda x: x.max(-1))

    def partition(mesh: Mesh, operands: Tree, result: Tree) -> Tree:
        given = operands[0].sharding
        kept = NamedSharding(mesh, P(*given.spec[: equal.ndim - 1]))
        return mesh, lambda x: x.max(-1), kept, (given,)

    read.def_partition(partition, sharding_rule="... i -> ...", reduction_factors=("i",))
    return read(equal)


_any_one.def_vmap(lambda size, batched, equal: (_any_one(equal), True))
