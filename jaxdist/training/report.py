"""What `fit` tells its caller, during a run and after it."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxdist.trees import Tree


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The outcome of `fit`. It can gain fields.

    Attributes:
        params: The model to evaluate, without a worker axis.
        opt_state: The optimizer's state; in lockstep, stacked over workers.
        losses: The training loss of every step of every worker, in the order taken.
        loss_workers: The worker that each loss came from.
        metrics: What `jaxdist.metrics` reports, and what the protocol adds.
    """

    params: Tree
    opt_state: Tree
    losses: np.ndarray
    loss_workers: np.ndarray
    metrics: dict[str, Any]

    def __repr__(self) -> str:
        return f"Result({len(self.losses)} losses, metrics={self.metrics})"


@dataclasses.dataclass(frozen=True)
class StepRecord:
    """What a `fit` callback is given after each step. It can gain fields.

    Attributes:
        step: Steps taken so far, per worker.
        loss: The workers' mean training loss on this step.
        seconds: Time since the run began.
        eval_params: Call it, within the callback, for the model to evaluate now.
        metrics: Call it, within the callback, for the optimizer's counters.
    """

    step: int
    loss: float
    seconds: float
    eval_params: Callable[[], Tree] = dataclasses.field(repr=False)
    metrics: Callable[[], dict[str, Any]] = dataclasses.field(repr=False)


class Reporter:
    """Keeps the losses, stops at a non-finite one, and feeds the progress bar and the callback."""

    def __init__(
        self,
        steps: int,
        progress: bool | None,
        callback: Callable[[StepRecord], Any] | None,
        tolerates_nonfinite: bool,
    ) -> None:
        from tqdm import auto, std  # on import it may warn about a notebook's widgets

        if progress is None:
            progress = "ipykernel" in sys.modules or (
                sys.stderr is not None and sys.stderr.isatty()
            )
        # tqdm's monitor thread would outlive the run.
        bar = type("Bar", (auto.tqdm if progress else std.tqdm,), {"monitor_interval": 0})
        self._bar = bar(total=steps, unit="step", leave=False, disable=not progress)
        self.callback = callback
        self._tolerates_nonfinite = tolerates_nonfinite
        self._start = time.perf_counter()
        self.losses: list[float] = []
        self.loss_workers: list[int] = []

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    def add_loss(self, worker: int, step: int, loss: float) -> None:
        if not math.isfinite(loss) and not self._tolerates_nonfinite:
            raise FloatingPointError(
                f"The loss is {loss} on worker {worker} at step {step}. Check the data for NaNs, "
                "lower the learning rate or clip the gradients; to step over bad batches, wrap "
                "the optimizer in jaxdist.skip_nonfinite."
            )
        self.losses.append(loss)
        self.loss_workers.append(worker)

    def finish_step(
        self,
        step: int,
        loss: float,
        eval_params: Callable[[], Tree],
        metrics: Callable[[], dict[str, Any]],
    ) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
            self._bar.update(step - self._bar.n)
        if self.callback is not None:
            seconds = time.perf_counter() - self._start
            self.callback(StepRecord(step, loss, seconds, eval_params, metrics))

    def result(self, params: Tree, opt_state: Tree, metrics: dict[str, Any]) -> Result:
        losses, workers = np.array(self.losses, float), np.array(self.loss_workers, int)
        return Result(params, opt_state, losses, workers, metrics)
