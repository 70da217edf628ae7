"""What the engines that are not lockstep share: reports, checkpoints and the result."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.asynchronous.budget import Report
from jaxdist.asynchronous.plan import Plan
from jaxdist.asynchronous.roster import Metrics, dealt_again
from jaxdist.base import devices, trees
from jaxdist.base.trees import Json, Tree
from jaxdist.iterables import Dealer
from jaxdist.job import Job
from jaxdist.state import RuleState, Traffic, make_tag
from jaxdist.training.report import Reporter, Result, Views, mean_aux
from jaxdist.training.saving import Checkpoints, check_model, stacked_like, steps_done


class Progress:
    """The caller's view of a run. A *step* is as many worker-steps as there are workers.

    Attributes:
        plan: The run, with its data at the place to start from.
        done: Each worker's steps, as far as they have been reported.
        stored: The checkpoint that the run started from, if any.
        model_states: Each worker's, as of its latest report.
    """

    def __init__(self, plan: Plan, reporter: Reporter, checkpoints: Checkpoints | None) -> None:
        self.plan, self._reporter, self.checkpoints = plan, reporter, checkpoints
        self.total, self.interruption = plan.job.steps * plan.workers, reporter.interruption
        every = checkpoints and checkpoints.every
        self._period = every * plan.workers if every else math.inf
        self.backlog = 2 * plan.workers if reporter.callback else self._period
        self.rewind()

    def rewind(self) -> None:
        """Goes back to the latest checkpoint, or to the start."""
        plan = self.plan
        usable = self.checkpoints.usable(plan.job, plan.workers) if self.checkpoints else iter(())
        self.stored, self.done = next(usable, None), [plan.job.first_step] * plan.workers
        self.model_states = self._first_model_states()
        self._aux: list[Tree] = []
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
        if isinstance(plan.job.batches, Dealer):
            plan.job.batches.deal(sum(self.done), self.total)

    def _first_model_states(self) -> list[Tree]:
        state, workers = self.plan.job.model_state, range(self.plan.workers)
        if self.stored:
            count = len(steps_done(self.stored))
            stacked = self.stored.read("model_state", stacked_like(state, count))
            if count == len(workers):
                return [trees.row(stacked, i) for i in workers]
            state = trees.merge_workers(stacked)
        return [Job.own_state(state, i) for i in workers]

    def model_state(self) -> Tree:
        """The consensus of the workers that have trained."""
        first = self.plan.job.first_step
        trained = [s for s, n in zip(self.model_states, self.done, strict=True) if n > first]
        return trees.merge_workers(devices.stack(trained or self.model_states))

    @property
    def is_ending(self) -> bool:
        """Whether the callback or a signal has cut the run short."""
        return self._reporter.is_ending

    def add(self, reports: list[Report]) -> None:
        for worker, (losses, aux, model_state) in reports:
            self._reporter.add_losses(np.full(len(losses), worker), losses)
            self.done[worker] += len(losses)
            self.model_states[worker] = model_state
            self._aux += aux if self._reporter.callback else []

    def announce(self, model: Callable[[], Tree], books: Callable[[], Metrics]) -> None:
        """Tells the progress bar and the callback of the steps completed since last time."""
        p, reporter = self.plan.workers, self._reporter
        steps = range(self._announced // p + 1, sum(self.done) // p + 1)
        views = Views(model, lambda: self._metrics(books()), self.model_state)
        for step in steps if reporter.callback else steps[-1:]:
            if self.is_ending:
                break
            later = sum(self.done) - step * p
            end, own = len(reporter.losses) - later, self._aux[: len(self._aux) - later]
            aux = mean_aux(jax.tree.map(lambda *x: np.array(x), *own)) if own else None
            del self._aux[: len(own)]
            reporter.finish_step(step, sum(reporter.losses[end - p : end]) / p, aux, views)
        self._announced = sum(self.done)

    def checkpoint_is_due(self) -> bool:
        return sum(self.done) // self._period > self._saved // self._period

    def save(self, items: dict[str, Tree], books: Json, again: bool = False) -> None:
        assert self.checkpoints is not None
        check_model(items["hub"]["center"])
        facts = {"method": self.plan.rule.name, "done": self.done, "books": books}
        if self.plan.job.model_state is not None:
            items = {**items, "model_state": devices.stack(self.model_states)}
        self.checkpoints.write(self.done, items, facts, again=again)
        self._saved = sum(self.done)

    def _metrics(self, books: Metrics) -> Metrics:
        p = self.plan.workers
        own = {"steps": sum(self.done) // p, "steps_per_worker": list(self.done)}
        return {**own, "exchanges": books["pushes"] // p, **books}

    def result(
        self, model: Tree, arrays: dict[str, Tree], books: Metrics, own: list[Tree]
    ) -> Result:
        """`own` has the `local` and `feedback` of the workers that have handed them back."""
        if (taken := sum(self.done)) < self.total and not self.is_ending:
            message = f"The workers ran out of data after {taken} of {self.total} steps in all."
            if taken == self.plan.job.first_step * self.plan.workers:
                raise ValueError(f"{message} data(worker_id, start_step) must yield batches.")
            warnings.warn(message, stacklevel=4)
        figures, rule = self._metrics(books), self.plan.rule
        local, feedback = None, (None,) * len(arrays["shared"])
        if own:
            local, feedback = trees.merge_workers(devices.stack(own)) if own[1:] else own[0]
        state = RuleState(
            tag=make_tag(rule.name, ()),
            step=jnp.int32(figures["steps"]),
            local=local,
            center=None if rule.sync_every is None else arrays["center"],
            shared=arrays["shared"],
            feedback=feedback,
            traffic=Traffic.of(*(figures[name] for name in Traffic._fields)),
        )
        return self._reporter.result(model, state, figures, self.model_state())
