"""Training the demo's model with one method."""

import dataclasses
import time
from typing import Any, NamedTuple

import jax
import optax

import jaxdist
from jaxdist.asynchronous.roster import Metrics
from jaxdist.base.trees import Tree
from jaxdist.data import batch_source
from jaxdist.demo import model
from jaxdist.demo.straggler import paced
from jaxdist.demo.text import Corpus

BATCH_SIZE = 64

held_out_loss = jax.jit(model.loss)


class Point(NamedTuple):
    step: int
    bytes_sent: int
    seconds: float
    loss: float


@dataclasses.dataclass(frozen=True)
class Run:
    """Held-out loss along the way, and at the end. Seconds leave out the evaluations."""

    curve: list[Point]
    metrics: Metrics

    @property
    def final(self) -> Point:
        return self.curve[-1]


def train(
    corpus: Corpus,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    workers: int,
    seed: int = 0,
    points: int = 1,
    straggler: float | None = None,
    **options: Any,
) -> Run:
    """Trains with `jaxdist.fit`, which gets `options`, evaluating about `points` times."""
    kept: list[tuple[Tree, tuple[int, int, float]]] = []
    params = model.init(jax.random.key(seed), corpus.symbols)
    batches = batch_source(corpus.train, workers, BATCH_SIZE, seed)
    start = time.perf_counter()

    # Losses are computed afterwards: a clock cannot be stopped for workers that do not wait.
    def keep(step: int, params: Tree, metrics: Metrics) -> None:
        params, sent = jax.device_get(params), metrics["bytes_sent"] if workers > 1 else 0
        kept.append((params, (step, sent, time.perf_counter() - start)))

    def callback(record: jaxdist.StepRecord) -> None:
        if record.step % max(1, steps // points) == 0 and record.step < steps:
            keep(record.step, record.eval_params(), record.metrics())

    result = jaxdist.fit(
        model.loss,
        params,
        optimizer,
        batches if straggler is None else paced(batches, straggler),
        steps=steps,
        workers=workers,
        callback=callback if points > 1 else None,
        **options,
    )
    keep(steps, result.params, result.metrics)
    curve = [Point(*when, float(held_out_loss(then, corpus.held_out))) for then, when in kept]
    return Run(curve, result.metrics)
