"""Collectives whose operand several devices of a worker hold, and only one may send."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxdist.base.collectives import Group
from jaxdist.base.trees import Tree


class Relay(Group):
    """Each device along `helpers` sends a part of every operand, and they pool what comes back.

    `sent` and `received` count the parts of all helpers.
    """

    def __init__(
        self, names: tuple[str, ...], helpers: tuple[str, ...], indices: Mapping[str, jax.Array]
    ) -> None:
        super().__init__(names, indices)
        self._helpers = Group(helpers, indices)

    def gather(self, x: jax.Array) -> jax.Array:
        return self._pooled(super().gather(self._part(x.ravel())), x.size).reshape(-1, *x.shape)

    def all_to_all(self, x: jax.Array) -> jax.Array:
        rows = x.reshape(self.size, -1)
        return self._pooled(super().all_to_all(self._part(rows)), rows.shape[1]).reshape(x.shape)

    def _all_reduce(self, reduce: Callable[..., Tree], tree: Tree) -> Tree:
        parts = super()._all_reduce(reduce, jax.tree.map(lambda x: self._part(x.ravel()), tree))
        pooled = self._helpers.pool(parts)
        return jax.tree.map(lambda x, y: y.ravel()[: x.size].reshape(x.shape), tree, pooled)

    def _part(self, x: jax.Array) -> jax.Array:
        """This device's share of the last axis."""
        count, length = self._helpers.size, x.shape[-1]
        padded = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % count)])
        parts = padded.reshape(*x.shape[:-1], count, -(-length // count))
        return jax.lax.dynamic_index_in_dim(parts, self._helpers.index(), -2, keepdims=False)

    def _pooled(self, rows: jax.Array, length: int) -> jax.Array:
        if jax.sharding.get_abstract_mesh().auto_axes:
            # Under vmap the compiler moves the rows, and would do so only once they are pooled.
            rows = jax.lax.with_sharding_constraint(rows, jax.P())
        return self._helpers.pool(rows).swapaxes(0, 1).reshape(len(rows), -1)[:, :length]

    def _count(self, operand: Tree, received_per_byte: float) -> None:
        super()._count([operand] * self._helpers.size, received_per_byte)
