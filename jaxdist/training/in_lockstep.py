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

from jaxdist import processes, trees
from jaxdist.checkpoint import resize
from jaxdist.collectives import DEFAULT_AXIS, Group
from jaxdist.inspection import eval_params, metrics
from jaxdist.job import Job, check_loss
from jaxdist.state import find_states
from jaxdist.training.report import Reporter, Result
from jaxdist.training.saving import Checkpoints, check_model, load_history, stacked_like
from jaxdist.trees import Tree
from jaxdist.workers import Workers

_END = object()


def train(
    job: Job, workers: Workers, reporter: Reporter, checkpoints: Checkpoints | None
) -> Result:
    step_fn = workers.map(functools.partial(_step, job, workers))
    start, state = _first_state(job, workers, reporter, checkpoints)
    is_last = {flag: workers.place(np.full(len(workers.local), flag)) for flag in (False, True)}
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
        checkpoints.write(
            step, {"state": state[:2]}, {"step": step, "workers": workers.size}, reporter.history()
        )

    # Reading a loss one step late keeps the devices busy, but a callback must see its own step.
    lag = int(reporter.callback is None)
    unread: list[tuple[int, jax.Array]] = []
    batches = itertools.chain(_stacked_batches(job, workers, start), [_END])
    for step, (batch, following) in enumerate(itertools.pairwise(batches), start + 1):
        last, unflushed = following is _END, None
        if checkpoints and last:
            # The same call resumes from before this step; a longer one from after it, unflushed.
            while unread:
                read(*unread.pop(0))
            save(step - 1, state)
            unflushed, _ = step_fn(jax.tree.map(jnp.copy, state), batch, is_last[False])
        state, losses = step_fn(state, batch, is_last[last])
        due = checkpoints and (last or (checkpoints.every and step % checkpoints.every == 0))
        unread.append((step, losses))
        while len(unread) > (0 if last or due else lag):
            read(*unread.pop(0))
        if due:
            save(step, unflushed or state)

    collect()
    params, opt_state, _ = state
    return reporter.result(eval_params(opt_state, params), opt_state, metrics(opt_state))


def _first_state(
    job: Job, workers: Workers, reporter: Reporter, checkpoints: Checkpoints | None
) -> tuple[int, Tree]:
    fresh = (job.params, job.optimizer.init(job.params))
    if not (checkpoints and (stored := checkpoints.latest(job.steps, below=job.steps))):
        return 0, workers.replicate((*fresh, 0))
    if stored.facts["workers"] == workers.size:
        state = stored.read("state", workers.replicate(fresh))
    else:
        params, opt_state = stored.read("state", stacked_like(fresh, stored.facts["workers"]))
        state = resize(params, opt_state, workers)
    load_history(stored, reporter)
    return stored.facts["step"], (*state, workers.replicate(stored.facts["step"]))


def _step(
    job: Job, workers: Workers, state: Tree, batch: Tree, is_last: jax.Array
) -> tuple[Tree, jax.Array]:
    params, opt_state, taken = state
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
                if step == start or len(streams) < workers.size:  # other processes would not know
                    raise ValueError(
                        f"{message} data(worker_id, start_step) must yield more."
                    ) from None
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
