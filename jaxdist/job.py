"""A checked request to train, as every protocol receives it."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxdist.base import trees
from jaxdist.base.trees import Count, Tree
from jaxdist.data import BatchSource
from jaxdist.freezing import Split
from jaxdist.sparse.gradients import row_gradients, sparse_value_and_grad
from jaxdist.sparse.program import Patterns, Program, find_tables
from jaxdist.sparse.rows import RowSparse, at_rows

# What one batch needs of the model: the dense leaves and the tables' rows, and those rows' indices.
View: TypeAlias = tuple[list[jax.Array], dict[int, jax.Array]]

_NOTHING_FROZEN = Split(None, None)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """`params` and `optimizer` are without the `frozen` leaves, which only the loss sees."""

    loss_fn: Callable[..., jax.Array]
    params: Tree
    optimizer: optax.GradientTransformationExtraArgs
    batches: BatchSource
    steps: int
    key: jax.Array | None
    tables: Patterns | None
    tolerates_nonfinite: bool
    split: Split = _NOTHING_FROZEN
    frozen: Tree = None

    def loss(self, params: Tree, *arguments: Tree) -> jax.Array:
        return self.loss_fn(self.split.join(params, self.frozen), *arguments)

    def with_frozen(self, frozen: Tree) -> "Job":
        """For a traced copy of them, or they would be compiled in as constants."""
        return dataclasses.replace(self, frozen=frozen)

    def loss_and_grads(
        self, params: Tree, batch: Tree, worker: Count, step: Count
    ) -> tuple[jax.Array, Tree]:
        grad = jax.value_and_grad(self.loss)
        if self.tables is not None:
            grad = sparse_value_and_grad(self.loss, tables=self.tables)
        return grad(params, batch, *self.keys(worker, step))

    def keys(self, worker: Count, step: Count) -> list[jax.Array]:
        """The loss's last argument, if it takes a key."""
        if self.key is None:
            return []
        return [jax.random.fold_in(jax.random.fold_in(self.key, worker), step)]

    def look_up(self, params: Tree, *request: Tree) -> View:
        """The half of `loss_and_grads` that runs where the tables are."""
        program, leaves = self._program(*request), jax.tree.leaves(params)

        def read(place: int, indices: jax.Array) -> jax.Array:
            return at_rows(leaves[place], indices).get()

        indices = program.indices(leaves, read, program.refuse_whole)
        return [
            read(i, indices[i]) if i in indices else x.copy() for i, x in enumerate(leaves)
        ], indices

    def loss_and_rows(self, view: View, *request: Tree) -> tuple[jax.Array, Tree]:
        """The half that runs on the worker."""
        loss, grads = row_gradients(self._program(*request), *view)
        return loss, jax.tree.unflatten(jax.tree.structure(self.params), grads)

    def as_params(self, view: View) -> Tree:
        """Parameters for a `lazy` optimizer, with the rows that the gradients have."""
        leaves = [
            RowSparse(view[1][i], x, len(table)) if i in view[1] else x
            for i, (x, table) in enumerate(zip(view[0], jax.tree.leaves(self.params), strict=True))
        ]
        return jax.tree.unflatten(jax.tree.structure(self.params), leaves)

    def _program(self, batch: Tree, worker: Count, step: Count) -> Program:
        assert self.tables is not None
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(trees.dtype_of(x))),
            self.params,
        )
        keys, names = self.keys(worker, step), find_tables(like, self.tables)
        return Program(lambda params: self.loss(params, batch, *keys), like, names)


def check_loss(worker: int, step: int, loss: float) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"The loss is {loss} on worker {worker} at step {step}. Check the data for NaNs, "
            "lower the learning rate or clip the gradients; to step over bad batches, wrap the "
            "optimizer in jaxdist.skip_nonfinite."
        )
