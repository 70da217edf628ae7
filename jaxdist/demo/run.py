"""Training the demo's model with one method."""

import dataclasses
import time
from typing import Any, NamedTuple

import jax
import optax

import jaxdist
from jaxdist.data import batch_source
from jaxdist.demo import model
from jaxdist.demo.straggler import paced
from jaxdist.demo.text import Corpus

BATCH_SIZE = 64

_held_out_loss = jax.jit(model.loss)


class Point(NamedTuple):
    step: int
    bytes_sent: int
    seconds: float
    loss: float


@dataclasses.dataclass(frozen=True)
class Run:
    """Held-out loss along the way, and at the end. Seconds leave out the evaluations."""

    curve: list[Point]
    metrics: dict[str, Any]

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
    curve: list[Point] = []
    params = model.init(jax.random.key(seed), corpus.symbols)
    batches = batch_source(corpus.train, workers, BATCH_SIZE, seed)
    start = time.perf_counter()

    def evaluate(step: int, params: Any, metrics: dict[str, Any]) -> None:
        nonlocal start
        paused = time.perf_counter()
        loss = float(_held_out_loss(jax.device_get(params), corpus.held_out))
        curve.append(Point(step, metrics["bytes_sent"] if workers > 1 else 0, paused - start, loss))
        start += time.perf_counter() - paused

    def callback(record: jaxdist.StepRecord) -> None:
        if record.step % max(1, steps // points) == 0 and record.step < steps:
            evaluate(record.step, record.eval_params(), record.metrics())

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
    evaluate(steps, result.params, result.metrics)
    return Run(curve, result.metrics)
