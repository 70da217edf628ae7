"""`fit` under the synchronous protocol."""

import array
import functools
import itertools
import warnings
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist.base import abstract, meshes, processes, trees
from jaxdist.base.collectives import DEFAULT_AXIS, Group
from jaxdist.base.trees import Tree
from jaxdist.checkpoint import resize
from jaxdist.checkpoint.stored import Stored
from jaxdist.inspection import eval_params, metrics
from jaxdist.job import Job, check_loss
from jaxdist.state import find_states
from jaxdist.training.report import Reporter, Result
from jaxdist.training.saving import Checkpoints, check_model
from jaxdist.workers import Workers

_END = object()


def train(
    job: Job, workers: Workers, reporter: Reporter, checkpoints: Checkpoints | None
) -> Result:
    step_fn = workers.map(functools.partial(_step, job, workers))
    stored, start, batches = _starting_point(job, workers, checkpoints)
    state = (*_first_state(job, workers, stored), workers.replicate(start))
    is_last = {flag: workers.place(np.full(len(workers.local), flag)) for flag in (False, True)}
    frozen = workers.replicate(job.frozen) if job.split else None
    own_losses = array.array("d")

    def read(step: int, stacked_losses: jax.Array) -> None:
        losses = processes.local_part(stacked_losses).tolist()
        if not job.tolerates_nonfinite:
            for worker, loss in zip(workers.local, losses, strict=True):
                check_loss(worker, step, loss)
        own_losses.extend(losses)
        mean = sum(losses) / len(losses)
        reporter.finish_step(
            step, mean, lambda: eval_params(state[1], state[0]), lambda: metrics(state[1])
        )

    def collect() -> None:
        # Not on every step: across processes it is a collective, which a local step must not need.
        table = np.array(own_losses).reshape(-1, len(workers.local))
        table = processes.join_columns(table, workers.local, workers.size)
        reporter.add_losses(np.tile(np.arange(workers.size), len(table)), table.ravel())
        del own_losses[:]

    def save(step: int, state: Tree) -> None:
        assert checkpoints is not None
        collect()
        check_model(state[0])
        facts = {"step": step, "workers": workers.size}
        checkpoints.write([step] * workers.size, {"state": state[:2]}, facts)

    # Reading a loss one step late keeps the devices busy, but a callback must see its own step.
    lag = int(reporter.callback is None)
    unread: list[tuple[int, jax.Array]] = []
    for step, (batch, following) in enumerate(itertools.pairwise(batches), start + 1):
        last, unflushed = following is _END, None
        if checkpoints and last:
            # The same call resumes from before this step; a longer one from after it, unflushed.
            while unread:
                read(*unread.pop(0))
            save(step - 1, state)
            unflushed, _ = step_fn(jax.tree.map(jnp.copy, state), batch, is_last[False], frozen)
        state, losses = step_fn(state, batch, is_last[last], frozen)
        due = checkpoints and (last or (checkpoints.every and step % checkpoints.every == 0))
        unread.append((step, losses))
        while len(unread) > (0 if last or due else lag):
            read(*unread.pop(0))
        if due:
            save(step, unflushed or state)

    collect()
    params, opt_state, _ = state
    return reporter.result(eval_params(opt_state, params), opt_state, metrics(opt_state))


def _starting_point(
    job: Job, workers: Workers, checkpoints: Checkpoints | None
) -> tuple[Stored | None, int, Iterator[Tree]]:
    """The latest checkpoint that a batch follows, since a run must end in a step to be closed."""
    usable = checkpoints.usable(job.steps, below=job.steps) if checkpoints else iter(())
    for stored in itertools.chain([next(usable, None)], usable):
        start = stored.facts["step"] if stored else 0
        resumed = checkpoints.resume(job, stored, [start] * workers.size) if checkpoints else job
        batches = _stacked_batches(resumed, workers, start)
        if (first := next(batches, _END)) is not _END:
            return stored, start, itertools.chain([first], batches, [_END])
    raise ValueError(
        f"A worker ran out of data after {start} of {job.steps} steps. "
        "data(worker_id, start_step) must yield more."
    )


def _first_state(job: Job, workers: Workers, stored: Stored | None) -> Tree:
    if not stored:
        return workers.replicate((job.params, job.optimizer.init(job.params)))
    params = jax.tree.map(abstract.described, job.params)
    like = workers.replicate((params, abstract.also_abstract(job.optimizer.init)(params)))
    if (count := stored.facts["workers"]) == workers.size:
        return stored.read("state", like)

    def recounted(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (count, *leaf.shape[1:])
        spec = meshes.fitted(leaf.sharding.spec, shape, workers.mesh)
        return leaf.update(shape=shape, sharding=jax.NamedSharding(workers.mesh, spec))

    params, opt_state = stored.read("state", jax.tree.map(recounted, like))
    return resize(params, opt_state, workers)


def _step(
    job: Job, workers: Workers, state: Tree, batch: Tree, is_last: jax.Array, frozen: Tree
) -> tuple[Tree, jax.Array]:
    (params, opt_state, taken), job = state, job.with_frozen(frozen)
    _check_connected(opt_state, workers)
    loss, grads = job.loss_and_grads(params, batch, Group((DEFAULT_AXIS,)).index(), taken)
    updates, opt_state = job.optimizer.update(grads, opt_state, params, flush=is_last)
    return (optax.apply_updates(params, updates), opt_state, taken + 1), trees.widen(loss)


def _check_connected(opt_state: Tree, workers: Workers) -> None:
    axes = tuple(axis for state in find_states(opt_state) if state.is_rule for axis in state.axes)
    if Group(axes).size < workers.size:
        raise ValueError(
            f"The optimizer communicates over axis_name={axes or None}, which does not span the "
            f"{workers.size} workers, so they would train apart. Leave axis_name at its default."
        )


def _stacked_batches(job: Job, workers: Workers, start: int) -> Iterator[Tree]:
    streams = {worker: iter(job.batches(worker, start)) for worker in workers.local}
    for step in range(start, job.steps):
        batches = []
        for worker, stream in streams.items():
            try:
                batches.append(next(stream))
            except StopIteration:
                message = f"Worker {worker} ran out of data after {step} of {job.steps} steps."
                if len(streams) < workers.size:  # other processes would not know
                    raise ValueError(
                        f"{message} data(worker_id, start_step) must yield more."
                    ) from None
                if step > start:
                    warnings.warn(f"{message} In lockstep that ends the run for all.", stacklevel=4)
                return
            except Exception as error:
                error.add_note(f"Raised on worker {worker}, at its step {step + 1}.")
                raise
        try:
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *batches)
        except ValueError as error:
            shapes = [jax.tree.map(np.shape, batch) for batch in batches]
            raise ValueError(
                f"The workers' batches differ at step {step + 1}: {shapes}. In lockstep they must "
                "have the same shapes: drop or pad short batches."
            ) from error
        yield workers.place(stacked)
