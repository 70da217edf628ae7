"""Starting the workers outside lockstep, afresh or from a checkpoint of any number of them."""

import dataclasses
from collections.abc import Sequence

import jax

from jaxdist.asynchronous.plan import Plan
from jaxdist.asynchronous.server import Server
from jaxdist.asynchronous.worker import Worker
from jaxdist.base import devices, trees
from jaxdist.base.trees import Json, Tree
from jaxdist.checkpoint.resizing import scale_progress
from jaxdist.checkpoint.stored import Stored
from jaxdist.iterables import Dealer
from jaxdist.lock_free.worker import LockFreeWorker, SharedMemory
from jaxdist.rule import LockFree
from jaxdist.staleness import StalenessPolicy
from jaxdist.training.progress import Progress
from jaxdist.training.saving import stacked_like, steps_done


def with_server(
    plan: Plan, homes: Sequence[jax.Device], progress: Progress
) -> tuple[Server, list[Worker]]:
    if not (stored := progress.stored) or len(steps_done(stored)) == plan.workers:
        server, workers = _as_stored(plan, homes, progress.done, stored)
    else:
        before, former = _former_run(plan, stored)
        for worker in former:
            worker.empty_windows()
        server = plan.server()
        _load(server, before.arrays(), before.books())
        workers = _workers(plan, server, homes, progress.done)
        if stored.has("workers"):
            merged = _merged(
                plan, devices.stack([worker.state() for worker in former]), len(former)
            )
            closed = all(worker.marks.get("closed") == worker.steps for worker in former)
            for i, worker in enumerate(workers):
                worker.marks["closed" if closed else "merged"] = worker.steps
                worker.load({**merged, "local": trees.own_keys(merged["local"], i)})
    for worker, model_state in zip(workers, progress.model_states, strict=True):
        worker.model_state = model_state
    return server, workers


def handed_in(plan: Plan, stored: Stored) -> tuple[dict[str, Tree], Json]:
    """A server's arrays and books, with all that its stored workers still held."""
    holds_work = plan.rule.sync_every is not None or plan.batches_a_step > 1
    server, workers = _former_run(plan, stored, with_workers=holds_work)
    for worker in workers:
        worker.finish()
    return server.arrays(), server.books()


def lock_free(
    plan: Plan, options: LockFree, progress: Progress
) -> tuple[SharedMemory, list[LockFreeWorker]]:
    memory = SharedMemory(plan)  # its workers create the shared state that a checkpoint then fills
    workers = [LockFreeWorker(plan, memory, options, *entry) for entry in enumerate(progress.done)]
    if progress.checkpoints and isinstance(plan.job.batches, Dealer):
        raise ValueError(
            "Lock-free workers read many batches at a time, so no checkpoint could tell its place "
            "in an iterable. Pass arrays or a function data(worker_id, start_step)."
        )
    if not (stored := progress.stored):
        if plan.carried:
            row_state, private = workers[0].stepper.row_step.split(plan.carried.local)
            _load(memory, memory.arrays() | {"row_state": row_state}, plan.carried_books())
            for i, worker in enumerate(workers):
                worker.load(trees.own_keys(private, i))
        return memory, workers
    like, own, count = memory.arrays(), workers[0].state()["local"], len(steps_done(stored))
    # In format 1, each worker had its own state of a 0-d parameter.
    moved = workers[0].stepper.row_step.scalars if stored.version == 1 else {}
    own = own | {place: like["row_state"][n] for n, place in moved.items()}
    like["row_state"] = [x for n, x in enumerate(like["row_state"]) if n not in moved]
    arrays = stored.read("hub", like)
    if stored.has("workers"):
        states = stored.read("workers", stacked_like({"local": own}, count))["local"]
        for n, place in moved.items():
            arrays["row_state"].insert(n, trees.consensus(states.pop(place)))
        for i, worker in enumerate(workers):
            same = count == plan.workers
            worker.load(
                trees.row(states, i) if same else trees.own_keys(trees.merge_workers(states), i)
            )
    _load(memory, arrays, stored.facts["books"])
    return memory, workers


def _former_run(
    plan: Plan, stored: Stored, with_workers: bool = True
) -> tuple[Server, list[Worker]]:
    done = steps_done(stored)
    former = dataclasses.replace(plan, workers=len(done), policy=StalenessPolicy())
    return _as_stored(former, [devices.device_for(0)] * len(done), done * with_workers, stored)


def _as_stored(
    plan: Plan, homes: Sequence[jax.Device], done: list[int], stored: Stored | None
) -> tuple[Server, list[Worker]]:
    server = plan.server()
    if stored:
        _load(server, stored.read("hub", jax.device_get(server.arrays())), stored.facts["books"])
    workers = _workers(plan, server, homes, done)
    if workers and stored and stored.has("workers"):
        states = stored.read("workers", stacked_like(workers[0].state(), len(done)))
        for i, worker in enumerate(workers):
            worker.load(trees.row(states, i))
        for worker, marks in zip(workers, stored.facts["books"].get("marks", ()), strict=False):
            worker.marks = dict(marks)
    return server, workers


def _workers(
    plan: Plan, server: Server, homes: Sequence[jax.Device], done: list[int]
) -> list[Worker]:
    start = server.model(), server.version
    return [Worker(plan, server, i, homes[i], (*start, n)) for i, n in enumerate(done)]


def _merged(plan: Plan, states: Tree, before: int) -> dict[str, Tree]:
    """The mean worker. What it has not sent keeps its effect on the center."""
    merged = trees.merge_workers(
        {name: states[name] for name in ("params", "anchor", "local", "feedback")}
    )
    if plan.rule.reduces == "sum":
        shrink = before / plan.workers
        merged["params"] = scale_progress(merged["params"], merged["anchor"], shrink)
        merged["feedback"] = tuple(
            f and f._replace(residual=trees.scale(f.residual, shrink)) for f in merged["feedback"]
        )
    return merged


def _load(center: Server | SharedMemory, arrays: dict[str, Tree], books: Json) -> None:
    center.load_arrays(arrays)
    center.load_books(books)
