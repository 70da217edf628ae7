"""A checked request to train, as every protocol receives it."""

import dataclasses
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from jaxdist import batch_statistics
from jaxdist.base import trees
from jaxdist.base.trees import Count, Tree
from jaxdist.data import BatchSource
from jaxdist.freezing import Split
from jaxdist.sparse.gradients import row_gradients, sparse_value_and_grad
from jaxdist.sparse.program import Patterns, Program, find_tables
from jaxdist.sparse.rows import RowSparse, at_rows

# What one batch needs of the model: the dense leaves and the tables' rows, and those rows' indices.
View: TypeAlias = tuple[list[jax.Array], dict[int, jax.Array]]
Outcome: TypeAlias = tuple[jax.Array, tuple[Tree, Tree]]  # loss, (model state, aux)

_NOTHING_FROZEN = Split(None, None)


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """`params` and `optimizer` are without the `frozen` leaves, which only the loss sees.

    `steps` is the step to end on, so it includes the `first_step`s that lie behind `opt_state`.
    """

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
    has_aux: bool = False
    model_state: Tree = None
    opt_state: Tree = None
    first_step: int = 0

    def loss(self, params: Tree, state: Tree, *arguments: Tree) -> Outcome:
        """`loss_fn`, in one form whatever it takes and returns."""
        if statistics := batch_statistics.find(params):
            batch_statistics.check(
                lambda p: self._loss(p, state, *arguments)[0], params, statistics
            )
        return self._loss(params, state, *arguments)

    def _loss(self, params: Tree, state: Tree, *arguments: Tree) -> Outcome:
        params = self.split.join(params, self.frozen)
        if self.model_state is None:
            result = self.loss_fn(params, *arguments)
            if not self.has_aux and isinstance(result, tuple):
                raise TypeError(
                    "loss_fn returned a tuple, where a scalar was expected. For (loss, aux) pass "
                    "has_aux=True, and for (loss, new_state) pass model_state."
                )
            loss, aux = _pair(result, "loss, aux") if self.has_aux else (result, None)
            return loss, (None, aux)
        form = "loss, (new_state, aux)" if self.has_aux else "loss, new_state"
        loss, rest = _pair(self.loss_fn(params, state, *arguments), form)
        new, aux = _pair(rest, form) if self.has_aux else (rest, None)
        trees.check_same_shapes("the state that loss_fn returns", new, "model_state", state)
        found = trees.by_path(new)
        new = trees.keep_dtypes(trees.map_with_path(lambda path, _: found[path], state), state)
        if self.tolerates_nonfinite:  # a batch that is stepped over must leave no trace here either
            new = trees.map_floats(lambda x, old: jnp.where(jnp.isfinite(loss), x, old), new, state)
        return loss, (new, aux)

    @staticmethod
    def own_state(model_state: Tree, worker: Count) -> Tree:
        """With keys of its own. Worker 0 keeps them, so that a consensus can be dealt out again."""
        return trees.map_keys(
            lambda key: jnp.where(worker == 0, key, trees.fold_in(key, worker)), model_state
        )

    def with_frozen(self, frozen: Tree) -> "Job":
        """For a traced copy of them, or they would be compiled in as constants."""
        return dataclasses.replace(self, frozen=frozen)

    def loss_and_grads(
        self, params: Tree, state: Tree, batch: Tree, worker: Count, step: Count
    ) -> tuple[Outcome, Tree]:
        grad = jax.value_and_grad(self.loss, has_aux=True)
        if self.tables is not None:
            grad = sparse_value_and_grad(self.loss, tables=self.tables, has_aux=True)
        outcome, grads = grad(params, state, batch, *self.keys(worker, step))
        return outcome, _downhill(grads)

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

    def loss_and_rows(self, view: View, *request: Tree) -> tuple[Outcome, Tree]:
        """The half that runs on the worker."""
        loss, grads = row_gradients(self._program(*request), *view, has_aux=True)
        return loss, _downhill(jax.tree.unflatten(jax.tree.structure(self.params), grads))

    def as_params(self, view: View) -> Tree:
        """Parameters for a `lazy` optimizer, with the rows that the gradients have."""
        leaves = [
            RowSparse(view[1][i], x, len(table)) if i in view[1] else x
            for i, (x, table) in enumerate(zip(view[0], jax.tree.leaves(self.params), strict=True))
        ]
        return jax.tree.unflatten(jax.tree.structure(self.params), leaves)

    def _program(self, state: Tree, batch: Tree, worker: Count, step: Count) -> Program:
        assert self.tables is not None
        like = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(trees.dtype_of(x))),
            self.params,
        )
        keys, names = self.keys(worker, step), find_tables(like, self.tables)
        return Program(lambda params: self.loss(params, state, batch, *keys), like, names)


def _pair(result: Tree, form: str) -> tuple[Tree, Tree]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"With these values of has_aux and model_state, loss_fn must return {form}, but one "
            f"of those pairs is a {type(result).__name__}."
        )
    return result[0], result[1]


def check_loss(worker: int, step: int, loss: float) -> None:
    if not math.isfinite(loss):
        raise FloatingPointError(
            f"The loss is {loss} on worker {worker} at step {step}. Check the data for NaNs, "
            "lower the learning rate or clip the gradients; to step over bad batches, wrap the "
            "optimizer in jaxdist.skip_nonfinite."
        )


def _downhill(grads: Tree) -> Tree:
    """optax descends along the conjugate of what `jax.grad` gives for a complex weight."""
    return trees.map_floats(lambda x: x.conj() if jnp.iscomplexobj(x) else x, grads)
