"""A checked request to train, as every protocol receives it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import optax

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

    def loss_and_grads(
        self, params: Tree, batch: Tree, worker: Any, step: Any
    ) -> tuple[jax.Array, Tree]:
        keys = []
        if self.key is not None:
            keys.append(jax.random.fold_in(jax.random.fold_in(self.key, worker), step))
        return jax.value_and_grad(self.loss_fn)(params, batch, *keys)
