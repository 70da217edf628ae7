"""What the engines that are not lockstep share: reports, checkpoints and the result."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxdist.host.hub import dealt_again
from jaxdist.host.ledger import Losses
from jaxdist.host.plan import Plan
from jaxdist.state import RuleState, Traffic, make_tag
from jaxdist.training.report import Reporter, Result
from jaxdist.training.saving import Checkpoints, check_model, load_history
from jaxdist.trees import Tree


class Progress:
    """The caller's view of a run. A *step* is as many worker-steps as there are workers.

    Attributes:
        done: Each worker's steps, as far as they have been reported.
        stored: The checkpoint that the run started from, if any.
    """

    def __init__(self, plan: Plan, reporter: Reporter, checkpoints: Checkpoints | None) -> None:
        self._plan, self._reporter, self.checkpoints = plan, reporter, checkpoints
        self.budget = plan.job.steps * plan.workers
        every = checkpoints and checkpoints.every
        self._period = every * plan.workers if every else math.inf
        self.backlog = 2 * plan.workers if reporter.callback else self._period
        self.rewind()

    def rewind(self) -> None:
        """Goes back to the latest checkpoint, or to the start."""
        plan = self._plan
        self.stored = self.checkpoints.latest(self.budget) if self.checkpoints else None
        self.done = [0] * plan.workers
        if self.stored:
            if self.stored.facts["method"] != plan.rule.name:
                raise ValueError(
                    f"{self.stored.name} is of the method {self.stored.facts['method']}, not "
                    f"{plan.rule.name}. Use the optimizer that wrote it, or another folder."
                )
            self.done = dealt_again(self.stored.facts["done"], plan.workers)
            load_history(self.stored, self._reporter)
        self._saved = self._announced = sum(self.done)

    def add(self, reports: list[Losses]) -> None:
        for worker, _, values in reports:
            self._reporter.add_losses(np.full(len(values), worker), values)
            self.done[worker] += len(values)

    def announce(
        self, model: Callable[[], Tree], hub_metrics: Callable[[], dict[str, Any]]
    ) -> None:
        """Tells the progress bar and the callback of the steps completed since last time."""
        p, reporter = self._plan.workers, self._reporter
        steps = range(self._announced // p + 1, sum(self.done) // p + 1)
        for step in steps if reporter.callback else steps[-1:]:
            end = len(reporter.losses) - (sum(self.done) - step * p)
            loss = sum(reporter.losses[end - p : end]) / p
            reporter.finish_step(step, loss, model, lambda: self._metrics(hub_metrics()))
        self._announced = sum(self.done)

    def checkpoint_is_due(self) -> bool:
        return sum(self.done) // self._period > self._saved // self._period

    def save(self, items: dict[str, Tree], books: dict[str, Any]) -> None:
        assert self.checkpoints is not None
        check_model(items["hub"]["center"])
        facts = {"method": self._plan.rule.name, "done": self.done, "books": books}
        self.checkpoints.write(sum(self.done), items, facts, self._reporter.history())
        self._saved = sum(self.done)

    def _metrics(self, hub: dict[str, Any]) -> dict[str, Any]:
        p = self._plan.workers
        own = {"steps": sum(self.done) // p, "steps_per_worker": list(self.done)}
        return {**own, "exchanges": hub["pushes"] // p, **hub}

    def result(self, model: Tree, arrays: dict[str, Tree], hub_metrics: dict[str, Any]) -> Result:
        if (taken := sum(self.done)) < self.budget:
            message = f"The workers ran out of data after {taken} of {self.budget} steps in all."
            if not taken:
                raise ValueError(f"{message} data(worker_id, start_step) must yield batches.")
            warnings.warn(message, stacklevel=4)
        figures, rule = self._metrics(hub_metrics), self._plan.rule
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
