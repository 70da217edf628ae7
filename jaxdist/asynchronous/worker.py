"""What a worker of `fit` does outside lockstep, whether it is a thread or a process."""

from typing import NamedTuple, Protocol, TypeAlias

import jax

from jaxdist.asynchronous.budget import Budget, Steps
from jaxdist.asynchronous.plan import Plan
from jaxdist.asynchronous.replica import Replica
from jaxdist.asynchronous.roster import Metrics, Roster
from jaxdist.asynchronous.server import Push, Reply
from jaxdist.asynchronous.windows import Windows
from jaxdist.base import devices, finite, trees
from jaxdist.base.trees import Tree
from jaxdist.inspection import codec_figures
from jaxdist.iterables import Dealer
from jaxdist.job import check_loss

Start: TypeAlias = tuple[Tree, int, int]  # the model, its version, and the worker's steps so far


class Owner(Protocol):
    """A `Server`, here or in another process."""

    def pull(self, worker: int, *request: Tree) -> tuple[Tree, int]: ...

    def push(self, push: Push) -> Reply: ...


class Turns(Protocol):
    """Where one worker gets its steps from."""

    def claim(self) -> int | None:
        """Waits for the worker's turn, and returns the number of its next step in the run."""

    def report(self, steps: Steps) -> None: ...

    def end_step(self) -> None: ...


class LocalTurns(NamedTuple):
    roster: Roster
    budget: Budget
    worker: int

    def claim(self) -> int | None:
        self.roster.wait(self.worker)
        return next(iter(self.budget.claim(self.worker, 1)), None)

    def report(self, steps: Steps) -> None:
        self.budget.report(self.worker, steps)

    def end_step(self) -> None:
        self.budget.release(self.worker)


def merge_figures(workers: list[Metrics]) -> Metrics:
    """One dict from each worker's `figures`: counts add up, and measures are averaged."""
    merged: Metrics = {}
    for name, first in workers[0].items() if workers else ():
        values = [figures[name] for figures in workers]
        merged[name] = first if isinstance(first, str) else sum(values)
        if isinstance(first, float):
            merged[name] /= len(values)
    return merged


class Worker:
    """One worker's loop and state.

    Attributes:
        steps: The batches that it has trained on.
        marks: Its `steps` when it was last "merged" from other workers, or "closed", and its
            latest "loss".
        model_state: Its own.
    """

    def __init__(
        self, plan: Plan, owner: Owner, worker: int, device: jax.Device, start: Start
    ) -> None:
        self._plan, self._owner, self._id, self._device = plan, owner, worker, device
        model, version, steps = start
        self._replica = replica = Replica(plan.compiled, worker, model, device)
        self._windows = Windows(plan.wrappers, model, device)
        replica.steps, replica.version, replica.clock = steps // plan.batches_a_step, version, 0
        self.steps = steps
        self.marks: dict[str, float] = {}
        self.model_state: Tree = None
        self._seen: Tree = None
        self._frozen = devices.to_device(plan.job.frozen, device)
        if given := plan.carried:
            self.load({"local": trees.own_keys(given.local, worker), "feedback": given.feedback})

    def own(self) -> Tree:
        """Its part of the optimizer's state: `local` and `feedback`."""
        return self._replica.state.local, self._replica.state.feedback

    def figures(self) -> Metrics:
        """What its codec and its `skip_nonfinite` have to report."""
        figures = codec_figures([(trees.by_path(f), 0) for f in self._replica.state.feedback if f])
        if self._plan.job.tolerates_nonfinite:
            figures["skipped"] = self._windows.skipped
        return figures

    def run(self, turns: Turns) -> bool:
        """Trains until the run's steps are taken, or its data ends: then it returns False."""
        source = self._plan.job.batches
        if isinstance(source, Dealer):
            offers = source.offers()
        else:
            offers = (lambda batch=batch: batch for batch in source(self._id, self.steps))
        if self.model_state is not None:
            self.model_state = devices.copy_to(self.model_state, self._device)
        for take in offers:
            if (ticket := turns.claim()) is None:
                return True
            self._replica.clock = ticket // self._plan.workers // self._plan.batches_a_step
            self._step(turns, devices.to_device(take(), self._device))
            turns.end_step()
        return False

    def _step(self, turns: Turns, batch: Tree) -> None:
        plan, request = self._plan, (self.model_state, batch, self._id, self.steps)
        view = self._replica.state.params
        if plan.rule.sync_every is None:
            view = self._pull(*(request if plan.pulls_rows else ()))
        (value, (self.model_state, aux)), grads = plan.loss_and_grads(self._frozen, view, *request)
        self.marks["loss"] = loss = float(value)
        if not plan.job.tolerates_nonfinite:
            check_loss(self._id, self.steps + 1, loss)
        turns.report(Steps([loss], [aux] * plan.job.has_aux, self.model_state))
        for ready in self._windows.feed(grads):
            self._apply(ready)
        self.steps += 1

    def _pull(self, *request: Tree) -> Tree:
        view, self._replica.version = self._owner.pull(self._id, *request)
        self._seen = devices.to_device(view, self._device)
        return self._seen

    def _apply(self, grads: Tree) -> None:
        plan, self._replica.value = self._plan, self.marks.get("loss")
        if plan.rule.sync_every is not None:
            self._replica.step(grads, self._owner.push)
        elif plan.job.tolerates_nonfinite and not finite.is_finite(grads):
            self._windows.skipped += 1  # optax.apply_if_finite's job, but a server refuses the push
        else:
            params = self._pull() if self._seen is None else self._seen
            if plan.pulls_rows and not plan.compiled.pushes_gradients:
                params = plan.job.as_params(params)
            self._replica.share(params, grads, self._owner.push)

    def empty_windows(self) -> None:
        for ready in self._windows.drain():
            self._apply(ready)

    def finish(self) -> None:
        """Hands in the work that the worker still holds."""
        self.empty_windows()
        if self.marks.get("closed") != self.steps:
            self._replica.flush(self._owner.push, everything=self.marks.get("merged") == self.steps)
            self.marks["closed"] = self.steps

    def state(self) -> dict[str, Tree]:
        counts = {name: getattr(self._replica, name) for name in ("steps", "version", "clock")}
        counts["skipped"] = self._windows.skipped
        return {**self._replica.state._asdict(), "gates": self._windows.states, "counts": counts}

    def load(self, state: dict[str, Tree]) -> None:
        """Takes over those parts of `state` that are there."""
        state, replica = {**self.state(), **state}, self._replica
        counts = jax.tree.map(int, state.pop("counts"))
        replica.steps, replica.version = counts["steps"], counts["version"]
        replica.clock, self._windows.skipped = counts["clock"], counts["skipped"]
        state = devices.copy_to(state, self._device)
        self._windows.states = state.pop("gates")
        replica.state = replica.state._replace(**state)
