"""What a worker of `fit` does outside lockstep, whether it is a thread or a process."""

from typing import Any

import jax

from jaxdist import trees
from jaxdist.host import intake
from jaxdist.host.hub import Hub
from jaxdist.host.ledger import Ledger
from jaxdist.host.plan import Gates, Plan
from jaxdist.host.replica import Replica
from jaxdist.inspection import codec_figures
from jaxdist.job import check_loss
from jaxdist.trees import Tree


class Link:
    """One worker's line to a hub and a ledger in the same process."""

    def __init__(self, hub: Hub, ledger: Ledger, worker: int) -> None:
        self.hub, self.ledger, self.worker = hub, ledger, worker

    def claim(self) -> int | None:
        """Waits for the worker's turn, and returns the number of its next step in the run."""
        self.hub.wait(self.worker)
        return next(iter(self.ledger.claim(self.worker, 1)), None)

    def pull(self, *request: Any) -> tuple[Tree, int]:
        return self.hub.pull(self.worker, *request)

    def report(self, loss: float) -> None:
        self.ledger.report(self.worker, [loss])

    def push(self, fragment: int, message: Tree, version: int, clock: int) -> Any:
        return self.hub.push(self.worker, fragment, message, version, clock)

    def end_step(self) -> None:
        self.ledger.release(self.worker)


def merge_figures(workers: list[dict[str, Any]]) -> dict[str, Any]:
    """One dict from each worker's `figures`: counts add up, and measures are averaged."""
    merged: dict[str, Any] = {}
    for name, first in workers[0].items() if workers else ():
        values = [figures[name] for figures in workers]
        merged[name] = first if isinstance(first, str) else sum(values)
        if isinstance(first, float):
            merged[name] /= len(values)
    return merged


class Worker:
    """One worker's loop and state. `steps` counts the batches that it has trained on."""

    def __init__(
        self, plan: Plan, worker: int, params: Tree, device: Any, steps: int, version: int
    ) -> None:
        self._plan, self._id, self._device = plan, worker, device
        self._replica = Replica(plan.arithmetic, worker, params, device)
        self._gates = Gates(plan.wrappers, params)
        self.steps, self._version, self._clock = steps, version, 0
        self._replica.steps = steps // self._gates.batches_a_step
        self._seen: Tree = None

    def figures(self) -> dict[str, Any]:
        """What its codec and its `skip_nonfinite` have to report."""
        figures = codec_figures([(trees.by_path(f), 0) for f in self._replica.state.feedback if f])
        if self._plan.job.tolerates_nonfinite:
            figures["skipped"] = self._gates.skipped
        return figures

    def run(self, link: Any) -> bool:
        """Trains until the run's steps are taken, or its data ends: then it returns False."""
        for batch in self._plan.job.batches(self._id, self.steps):
            if (ticket := link.claim()) is None:
                return True
            self._clock = ticket // self._plan.workers // self._gates.batches_a_step
            self._step(link, intake.to_device(batch, self._device))
            link.end_step()
        return False

    def _step(self, link: Any, batch: Tree) -> None:
        plan, request = self._plan, (batch, self._id, self.steps)
        view = self._replica.state.params
        if plan.rule.sync_every is None:
            view, self._version = link.pull(*(request if plan.pulls_rows else ()))
            view = self._seen = intake.to_device(view, self._device)
        loss, grads = plan.loss_and_grads(view, *request)
        if not plan.job.tolerates_nonfinite:
            check_loss(self._id, self.steps + 1, float(loss))
        link.report(float(loss))
        for ready in self._gates.feed(grads):
            self._apply(link, ready)
        self.steps += 1

    def _apply(self, link: Any, grads: Tree) -> None:
        plan = self._plan
        if plan.rule.sync_every is not None:
            self._replica.step(grads, self._clock, lambda *sent: self._push(link, *sent))
        elif plan.job.tolerates_nonfinite and not intake.is_finite(grads):
            self._gates.skipped += 1  # optax.apply_if_finite's job, but a hub refuses the push
        else:
            params = self._seen
            if plan.pulls_rows and not plan.arithmetic.sends_gradients:
                params = plan.job.as_params(params)
            self._replica.share(params, grads, self._clock, lambda *sent: self._push(link, *sent))

    def _push(self, link: Any, fragment: int, message: Tree) -> Any:
        reply = link.push(fragment, message, self._version, self._clock)
        self._version = reply.version
        return reply

    def finish(self, link: Any) -> None:
        """Hands in the work that the worker still holds."""
        for ready in self._gates.drain():
            if self._seen is None and self._plan.rule.sync_every is None:
                self._seen = intake.to_device(link.pull()[0], self._device)
            self._apply(link, ready)
        self._replica.flush(lambda *sent: self._push(link, *sent))

    def state(self) -> dict[str, Tree]:
        counts = {
            "steps": self._replica.steps,
            "version": self._version,
            "clock": self._clock,
            "skipped": self._gates.skipped,
        }
        return {**self._replica.state._asdict(), "gates": self._gates.states, "counts": counts}

    def load(self, state: dict[str, Tree]) -> None:
        """Takes over those parts of `state` that are there."""
        state = {**self.state(), **state}
        counts = jax.tree.map(int, state.pop("counts"))
        self._replica.steps, self._version = counts["steps"], counts["version"]
        self._clock, self._gates.skipped = counts["clock"], counts["skipped"]
        state = intake.copy_to(state, self._device)
        self._gates.states = state.pop("gates")
        self._replica.state = self._replica.state._replace(**trees.keep_dtypes(state, state))
