"""What the engines that are not lockstep share: reports, checkpoints and the result."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxdist.asynchronous.budget import Losses
from jaxdist.asynchronous.plan import Plan
from jaxdist.asynchronous.roster import Metrics, dealt_again
from jaxdist.base.trees import Json, Tree
from jaxdist.state import RuleState, Traffic, make_tag
from jaxdist.training.report import Reporter, Result
from jaxdist.training.saving import Checkpoints, check_model


class Progress:
    """The caller's view of a run. A *step* is as many worker-steps as there are workers.

    Attributes:
        plan: The run, with its data at the place to start from.
        done: Each worker's steps, as far as they have been reported.
        stored: The checkpoint that the run started from, if any.
    """

    def __init__(self, plan: Plan, reporter: Reporter, checkpoints: Checkpoints | None) -> None:
        self.plan, self._reporter, self.checkpoints = plan, reporter, checkpoints
        self.total = plan.job.steps * plan.workers
        every = checkpoints and checkpoints.every
        self._period = every * plan.workers if every else math.inf
        self.backlog = 2 * plan.workers if reporter.callback else self._period
        self.rewind()

    def rewind(self) -> None:
        """Goes back to the latest checkpoint, or to the start."""
        plan = self.plan
        self.stored = next(self.checkpoints.usable(self.total), None) if self.checkpoints else None
        self.done = [0] * plan.workers
        if self.stored:
            if self.stored.facts["method"] != plan.rule.name:
                raise ValueError(
                    f"{self.stored.name} is of the method {self.stored.facts['method']}, not "
                    f"{plan.rule.name}. Use the optimizer that wrote it, or another folder."
                )
            self.done = dealt_again(self.stored.facts["done"], plan.workers)
        if self.checkpoints:
            job = self.checkpoints.resume(plan.job, self.stored, self.done)
            self.plan = dataclasses.replace(plan, job=job)
        self._saved = self._announced = sum(self.done)

    def add(self, reports: list[Losses]) -> None:
        for worker, _, values in reports:
            self._reporter.add_losses(np.full(len(values), worker), values)
            self.done[worker] += len(values)

    def announce(self, model: Callable[[], Tree], books: Callable[[], Metrics]) -> None:
        """Tells the progress bar and the callback of the steps completed since last time."""
        p, reporter = self.plan.workers, self._reporter
        steps = range(self._announced // p + 1, sum(self.done) // p + 1)
        for step in steps if reporter.callback else steps[-1:]:
            end = len(reporter.losses) - (sum(self.done) - step * p)
            loss = sum(reporter.losses[end - p : end]) / p
            reporter.finish_step(step, loss, model, lambda: self._metrics(books()))
        self._announced = sum(self.done)

    def checkpoint_is_due(self) -> bool:
        return sum(self.done) // self._period > self._saved // self._period

    def save(self, items: dict[str, Tree], books: Json, again: bool = False) -> None:
        assert self.checkpoints is not None
        check_model(items["hub"]["center"])
        facts = {"method": self.plan.rule.name, "done": self.done, "books": books}
        self.checkpoints.write(self.done, items, facts, again=again)
        self._saved = sum(self.done)

    def _metrics(self, books: Metrics) -> Metrics:
        p = self.plan.workers
        own = {"steps": sum(self.done) // p, "steps_per_worker": list(self.done)}
        return {**own, "exchanges": books["pushes"] // p, **books}

    def result(self, model: Tree, arrays: dict[str, Tree], books: Metrics) -> Result:
        if (taken := sum(self.done)) < self.total:
            message = f"The workers ran out of data after {taken} of {self.total} steps in all."
            if not taken:
                raise ValueError(f"{message} data(worker_id, start_step) must yield batches.")
            warnings.warn(message, stacklevel=4)
        figures, rule = self._metrics(books), self.plan.rule
        state = RuleState(
            tag=make_tag(rule.name, ()),
            step=jnp.int32(figures["steps"]),
            local=None,
            center=None if rule.sync_every is None else arrays["center"],
            shared=arrays["shared"],
            feedback=(None,) * len(arrays["shared"]),
            traffic=Traffic.of(*(figures[name] for name in Traffic._fields)),
        )
        return self._reporter.result(model, state, figures)
