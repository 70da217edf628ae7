"""`fit` under the parameter-server protocol, with the server and the workers as Ray actors."""

import math
import time
from collections.abc import Mapping

import jax

from jaxdist.asynchronous.worker import merge_figures
from jaxdist.base.trees import Tree
from jaxdist.cluster.actors import to_host
from jaxdist.cluster.supervisor import MAX_FAILURES, ServerLost, Supervisor
from jaxdist.training import resuming
from jaxdist.training.progress import Progress
from jaxdist.training.report import Result

_POLL_SECONDS = 0.1
# How long workers get, after a signal, to hand in what they hold.
_INTERRUPT_GRACE, _SAVING_GRACE = 1.5, 15.0


def train(
    resources: Mapping[str, float] | None, timeout: float | None, progress: Progress
) -> Result:
    faults, failures = {"server_restarts": 0, "lost_steps": 0}, 0
    with Supervisor(progress.plan, resources, timeout) as actors:
        while True:
            started_at = sum(progress.done)
            try:
                return _serve(actors, progress, faults)
            except ServerLost as error:
                reached = sum(progress.done)
                if progress.checkpoints:
                    progress.rewind()
                failures = 1 if sum(progress.done) > started_at else failures + 1
                if not progress.checkpoints or failures >= MAX_FAILURES:
                    cause = (
                        "keeps dying"
                        if progress.checkpoints
                        else "needs checkpoint_dir to come back"
                    )
                    raise RuntimeError(
                        f"The parameter server died after {reached} worker-steps, and {cause}."
                    ) from error.__cause__
                faults["server_restarts"] += 1
                faults["lost_steps"] += reached - sum(progress.done)


def _serve(actors: Supervisor, progress: Progress, faults: dict[str, int]) -> Result:
    """Runs one server from the latest checkpoint until the end, or until it dies."""

    def snapshot(final: bool) -> Tree:
        reports, arrays, books = actors.call("snapshot", final)
        progress.add(reports)
        # The last checkpoint waits for the closing exchanges, since workers' state is not saved.
        if progress.checkpoints and (final or sum(progress.done) < progress.total):
            progress.save({"hub": arrays}, books, again=final)
        return arrays

    def model() -> Tree:
        return jax.tree.map(jax.numpy.array, actors.call("model"))

    stored = progress.stored
    saved = stored and to_host(resuming.handed_in(progress.plan, stored))
    actors.new_server(progress.total, progress.done, progress.backlog, saved)
    if progress.checkpoints and not stored:
        snapshot(final=False)
    actors.run_workers(progress.model_states)
    progress.interruption.holding, deadline = True, math.inf
    while actors.is_running() and time.monotonic() < deadline:
        reports, vitals = actors.call("poll", _POLL_SECONDS)
        progress.add(reports)
        progress.announce(model, lambda: actors.call("metrics"))
        if progress.is_ending:
            actors.call("stop")
        elif progress.checkpoint_is_due():
            snapshot(final=False)
        if progress.interruption.error:
            grace = _SAVING_GRACE if progress.checkpoints else _INTERRUPT_GRACE
            deadline = min(deadline, time.monotonic() + grace)
        actors.supervise(vitals, 0 if progress.is_ending else progress.total - sum(progress.done))
    arrays = jax.tree.map(jax.numpy.array, snapshot(final=True))
    progress.announce(model, lambda: actors.call("metrics"))
    figures = merge_figures([figures for figures, _ in actors.ended])
    figures = {**actors.call("metrics"), **figures, **faults, "worker_restarts": actors.restarts}
    return progress.result(model(), arrays, figures, [own for _, own in actors.ended])
