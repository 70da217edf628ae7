"""`fit` under the parameter-server protocol, with the server and the workers as Ray actors."""

from collections.abc import Mapping

import jax

from jaxdist.cluster.crew import MAX_FAILURES, Crew, ServerLost
from jaxdist.host.plan import Plan
from jaxdist.host.worker_loop import merge_figures
from jaxdist.training.apart import Progress
from jaxdist.training.report import Result
from jaxdist.trees import Tree

_POLL_SECONDS = 0.1


def train(plan: Plan, resources: Mapping[str, float] | None, progress: Progress) -> Result:
    faults, failures = {"server_restarts": 0, "lost_steps": 0}, 0
    with Crew(plan, resources) as crew:
        while True:
            started_at = sum(progress.done)
            try:
                return _serve(crew, progress, faults)
            except ServerLost as error:
                reached = sum(progress.done)
                if progress.checkpoints:
                    progress.rewind()
                failures = 1 if sum(progress.done) > started_at else failures + 1
                if not progress.stored or failures >= MAX_FAILURES:
                    cause = (
                        "keeps dying" if progress.stored else "needs checkpoint_dir to come back"
                    )
                    raise RuntimeError(
                        f"The parameter server died after {reached} worker-steps, and {cause}."
                    ) from error.__cause__
                faults["server_restarts"] += 1
                faults["lost_steps"] += reached - sum(progress.done)


def _serve(crew: Crew, progress: Progress, faults: dict[str, int]) -> Result:
    """Runs one server from the latest checkpoint until the end, or until it dies."""

    def snapshot(final: bool) -> Tree:
        reports, arrays, books = crew.call("snapshot", final)
        progress.add(reports)
        # The last checkpoint waits for the closing exchanges, since workers' state is not saved.
        if progress.checkpoints and (final or sum(progress.done) < progress.budget):
            progress.save({"hub": arrays}, books)
        return arrays

    def model() -> Tree:
        return jax.tree.map(jax.numpy.array, crew.call("model"))

    crew.new_server()
    blank, stored = crew.call("blank"), progress.stored
    saved = stored and (stored.read("hub", blank), stored.facts["books"])
    crew.call("start", progress.budget, progress.done, progress.backlog, saved)
    if progress.checkpoints and not stored:
        snapshot(final=False)
    crew.run_workers()
    while crew.is_running():
        reports, starting = crew.call("poll", _POLL_SECONDS)
        progress.add(reports)
        progress.announce(model, lambda: crew.call("metrics"))
        if progress.checkpoint_is_due():
            snapshot(final=False)
        crew.supervise(starting, progress.budget - sum(progress.done))
    arrays = jax.tree.map(jax.numpy.array, snapshot(final=True))
    progress.announce(model, lambda: crew.call("metrics"))
    figures = {**crew.call("metrics"), **merge_figures(crew.figures), **faults}
    return progress.result(model(), arrays, {**figures, "worker_restarts": crew.restarts})
