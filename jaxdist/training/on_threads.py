"""`fit` under the asynchronous and parameter-server protocols, with a thread for each worker."""

import operator
import threading
import time
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxdist import trees
from jaxdist.algorithms.gradient_sharing import GradientSharing
from jaxdist.algorithms.hogwild import Hogwild
from jaxdist.algorithms.synchronous import Synchronous
from jaxdist.checkpoint.resizing import merge_workers, residual_factor
from jaxdist.checkpoint.storage import Stored
from jaxdist.host import intake
from jaxdist.host.hub import Hub
from jaxdist.host.ledger import Ledger
from jaxdist.host.lock_free_loop import LockFreeWorker, SharedMemory
from jaxdist.host.mailboxes import Broadcast
from jaxdist.host.plan import Plan
from jaxdist.host.tensor_locks import TensorLocks
from jaxdist.host.worker_loop import Link, Worker, merge_figures
from jaxdist.staleness import StalenessPolicy
from jaxdist.training.apart import Progress
from jaxdist.training.report import Result
from jaxdist.training.saving import stacked_like
from jaxdist.trees import Tree

_POLL_SECONDS = 0.05
# How long to wait for a worker that is stuck in the user's code, after Ctrl-C and after an error.
_INTERRUPT_GRACE, _ERROR_GRACE = 1.5, 30.0


def train(plan: Plan, owned: bool, devices: Sequence[Any], progress: Progress) -> Result:
    hub = plan.server() if owned else _unowned_hub(plan)
    workers = _workers(plan, hub, devices, progress)
    ledger = Ledger(progress.budget, progress.done, progress.backlog)
    links = [Link(hub, ledger, i) for i in range(plan.workers)]

    def save() -> None:
        progress.add(ledger.drain(0))
        states = intake.to_device([worker.state() for worker in workers], intake.device_for(0))
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *states)
        progress.save({"hub": hub.arrays(), "workers": stacked}, hub.books())

    with _Crew(workers, links) as crew:
        running = True
        while running:
            running = crew.is_running()
            progress.add(ledger.drain(_POLL_SECONDS if running else 0))
            progress.announce(hub.model, hub.metrics)
            if running and progress.checkpoint_is_due():
                with ledger.paused() as whole:
                    if whole:
                        save()

    if progress.checkpoints:
        save()
    for i in crew.unfinished:
        workers[i].finish(links[i])
    hub.settle()
    figures = {**hub.metrics(), **merge_figures([worker.figures() for worker in workers])}
    return progress.result(hub.model(), hub.arrays(), figures)


def _unowned_hub(plan: Plan) -> Hub:
    if isinstance(plan.rule, Hogwild):
        return SharedMemory(plan)
    # A policy needs one version of the whole model, and tables must be updated in place.
    if plan.policy == StalenessPolicy() and plan.job.tables is None:
        if type(plan.rule) is Synchronous:
            return TensorLocks(plan.rule, plan.job.params, plan.workers, plan.codec)
        if type(plan.rule) is GradientSharing:
            return Broadcast(plan.rule, plan.job.params, plan.workers, plan.codec)
    return plan.server()


def _workers(plan: Plan, hub: Hub, devices: Sequence[Any], progress: Progress) -> list[Any]:
    workers: list[Any] = []
    if isinstance(hub, SharedMemory):  # they create the shared state that a checkpoint then fills
        workers = [LockFreeWorker(plan, hub, i, steps) for i, steps in enumerate(progress.done)]
    if stored := progress.stored:
        hub.load_arrays(stored.read("hub", jax.device_get(hub.arrays())))
        hub.load_books(stored.facts["books"])
    if not workers:
        start = hub.model()
        workers = [
            Worker(plan, i, start, devices[i], steps, hub.version)
            for i, steps in enumerate(progress.done)
        ]
    if stored and stored.has("workers"):
        for worker, state in zip(
            workers, _stored_states(plan, stored, workers[0].state()), strict=True
        ):
            worker.load(state)
    return workers


def _stored_states(plan: Plan, stored: Stored, like: Tree) -> list[Tree]:
    before = len(stored.facts["done"])
    stacked = stored.read("workers", stacked_like(like, before))
    if before == plan.workers:
        return [jax.tree.map(operator.itemgetter(i), stacked) for i in range(before)]
    merged, factor = merge_workers(stacked), residual_factor(plan.rule.name, before, plan.workers)
    feedback = tuple(
        f and f._replace(residual=trees.scale(f.residual, factor))
        for f in merged.get("feedback", ())
    )
    return [
        {"local": trees.own_keys(merged["local"], i), "feedback": feedback}
        for i in range(plan.workers)
    ]


class _Crew:
    """The workers' threads. Leaving the block stops and joins them, and raises the first error.

    Attributes:
        unfinished: The workers that still hold work, so that a checkpoint can come before it.
    """

    def __init__(self, workers: list[Any], links: list[Link]) -> None:
        self._links, self.unfinished = links, list(range(len(workers)))
        self._errors: list[BaseException] = []
        self._ended: list[int] = []
        x64 = trees.has_x64()
        self._threads = [
            threading.Thread(
                target=self._work,
                args=(worker, link, x64),
                name=f"jaxdist worker {link.worker}",
                daemon=True,
            )
            for worker, link in zip(workers, links, strict=True)
        ]

    def _work(self, worker: Any, link: Link, x64: bool) -> None:
        try:
            with jax.enable_x64(x64):
                if not worker.run(link):
                    link.ledger.claim(link.worker, 0)
                    worker.finish(link)
                    self.unfinished.remove(link.worker)
            link.hub.leave(link.worker)
        except BaseException as error:
            error.add_note(f"Raised on worker {link.worker}, at its step {worker.steps + 1}.")
            self._errors.append(error)
            self._stop()
        finally:
            link.end_step()
            self._ended.append(link.worker)
            link.ledger.wake()

    def _stop(self) -> None:
        self._links[0].ledger.stop()
        self._links[0].hub.dismiss()

    def is_running(self) -> bool:
        return not self._errors and len(self._ended) < len(self._threads)

    def __enter__(self) -> "_Crew":
        try:
            for thread in self._threads:
                thread.start()
        except BaseException as error:
            self.__exit__(type(error), error)
            raise
        return self

    def __exit__(self, kind: Any, error: BaseException | None, *_: object) -> None:
        self._stop()
        grace = _INTERRUPT_GRACE if isinstance(error, KeyboardInterrupt) else _ERROR_GRACE
        deadline = time.monotonic() + grace
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                warnings.warn(f"{thread.name} is busy, and will end after its step.", stacklevel=1)
        if self._errors and error is None:
            raise self._errors[0]
