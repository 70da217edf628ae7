"""A checked request to train, as every protocol receives it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxdist.sparse.gradients import sparse_value_and_grad
from jaxdist.sparse.program import Patterns
from jaxdist.training.data import BatchSource
from jaxdist.trees import Tree


@dataclasses.dataclass(frozen=True)
class Job:
    loss_fn: Callable[..., jax.Array]
    params: Tree
    optimizer: optax.GradientTransformationExtraArgs
    batches: BatchSource
    steps: int
    key: jax.Array | None
    tables: Patterns | None

    def loss_and_grads(
        self, params: Tree, batch: Tree, worker: Any, step: Any
    ) -> tuple[jax.Array, Tree]:
        grad = jax.value_and_grad(self.loss_fn)
        if self.tables is not None:
            grad = sparse_value_and_grad(self.loss_fn, tables=self.tables)
        return grad(params, batch, *self.keys(worker, step))

    def keys(self, worker: Any, step: Any) -> list[jax.Array]:
        """The loss's last argument, if it takes a key."""
        if self.key is None:
            return []
        return [jax.random.fold_in(jax.random.fold_in(self.key, worker), step)]
