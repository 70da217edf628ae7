"""`fit` under the synchronous protocol."""

import functools
import itertools
import warnings
from collections.abc import Iterator

import jax
import numpy as np
import optax

from jaxdist import trees
from jaxdist.collectives import DEFAULT_AXIS, Group
from jaxdist.inspection import eval_params, metrics
from jaxdist.state import find_states
from jaxdist.training.job import Job
from jaxdist.training.report import Reporter, Result
from jaxdist.trees import Tree
from jaxdist.workers import Workers

_END = object()


def train(job: Job, workers: Workers, reporter: Reporter) -> Result:
    step_fn = workers.map(functools.partial(_step, job, workers))
    state = workers.replicate((job.params, job.optimizer.init(job.params), 0))
    is_last = {flag: workers.place(np.full(workers.size, flag)) for flag in (False, True)}

    def report(step: int, stacked_losses: jax.Array) -> None:
        losses = np.asarray(stacked_losses).tolist()
        for worker, loss in enumerate(losses):
            reporter.add_loss(worker, step, loss)
        reporter.finish_step(
            step,
            sum(losses) / len(losses),
            lambda: eval_params(state[1], state[0]),
            lambda: metrics(state[1]),
        )

    # Reading a loss one step late keeps the devices busy, but a callback must see its own step.
    lag, unread = int(reporter.callback is None), []
    batches = itertools.chain(_stacked_batches(job, workers), [_END])
    for step, (batch, following) in enumerate(itertools.pairwise(batches), start=1):
        state, losses = step_fn(state, batch, is_last[following is _END])
        unread.append((step, losses))
        while len(unread) > (0 if following is _END else lag):
            report(*unread.pop(0))

    params, opt_state, _ = state
    return reporter.result(eval_params(opt_state, params), opt_state, metrics(opt_state))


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


def _stacked_batches(job: Job, workers: Workers) -> Iterator[Tree]:
    streams = [iter(job.batches(worker, 0)) for worker in range(workers.size)]
    for step in range(job.steps):
        batches = [next(stream, _END) for stream in streams]
        if ended := [worker for worker, batch in enumerate(batches) if batch is _END]:
            message = f"Worker {ended[0]} ran out of data after {step} of {job.steps} steps."
            if step == 0:
                raise ValueError(f"{message} data(worker_id, start_step) must yield batches.")
            warnings.warn(f"{message} In lockstep that ends the run for all.", stacklevel=4)
            return
        try:
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *batches)
        except ValueError as error:
            shapes = [jax.tree.map(np.shape, batch) for batch in batches]
            raise ValueError(
                f"The workers' batches differ at step {step + 1}: {shapes}. In lockstep they must "
                "have the same shapes: drop or pad short batches."
            ) from error
        yield workers.place(stacked)
