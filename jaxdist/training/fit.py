"""One call that trains a model across workers."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxdist import arguments, trees
from jaxdist.collectives import DEFAULT_AXIS
from jaxdist.sparse.program import Patterns
from jaxdist.training import in_lockstep, optimizers
from jaxdist.training.data import batch_source
from jaxdist.training.job import Job
from jaxdist.training.report import Reporter, Result, StepRecord
from jaxdist.trees import Tree
from jaxdist.workers import Workers


def fit(
    loss_fn: Callable[..., jax.Array],
    params: Tree,
    optimizer: optax.GradientTransformation,
    data: Any,
    *,
    steps: int,
    workers: int | Workers | None = None,
    per_worker_batch_size: int | None = None,
    seed: int = 0,
    protocol: str = "synchronous",
    key: jax.Array | None = None,
    tables: Patterns | None = None,
    callback: Callable[[StepRecord], Any] | None = None,
    progress: bool | None = None,
) -> Result:
    """Trains `params` on `data` with several workers.

    The last step ends in an exchange, so no trailing work is lost. Models with mutable state,
    such as batch norm, need a step of your own under `Workers.map`.

    Args:
        loss_fn: `loss_fn(params, batch)`, or `loss_fn(params, batch, key)` if `key` is given,
            returning a scalar.
        params: The initial parameters. They are copied, and stay valid.
        optimizer: One of jaxdist's, or a plain optax optimizer, which is made `synchronous`.
        data: A tree of arrays, which is shuffled, split between workers and batched; or a function
            `data(worker_id, start_step)` that returns an iterator of one worker's batches.
        steps: Steps per worker.
        workers: A count or a `Workers`. The default is one a device.
        per_worker_batch_size: For arrays only. The default is 32, or a worker's share if smaller.
        seed: Seeds the shuffling of arrays.
        protocol: How workers communicate.
        key: A PRNG key, from which `loss_fn` gets a new one for each worker and step.
        tables: Paths or globs of embedding tables. They get row gradients, as from
            `sparse_value_and_grad`, and the optimizer steps on those rows, as with `lazy`.
        callback: Called with a `StepRecord` after each step.
        progress: Whether to show a progress bar. By default, on a terminal and in a notebook.

    Returns:
        The trained model, the optimizer's state, the losses and the metrics.

    Raises:
        FloatingPointError: If the loss or the model stops being finite. A non-finite loss is let
            pass if the optimizer has `skip_nonfinite` or `optax.apply_if_finite` in it.

    Example:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> x = jnp.linspace(-1, 1, 256)
        >>> loss = lambda w, batch: jnp.mean((w * batch[0] - batch[1]) ** 2)
        >>> tx = jaxdist.local_sgd(optax.sgd(0.5), sync_every=10)
        >>> result = jaxdist.fit(loss, 0.0, tx, (x, 3 * x), steps=40)
        >>> round(float(result.params), 3), result.metrics["exchanges"]
        (3.0, 4)
    """
    if protocol != "synchronous":
        raise ValueError(f"protocol must be 'synchronous', but got {protocol!r}.")
    for name, function in {"loss_fn": loss_fn, "callback": callback or print}.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, but got {function!r}.")
    steps = arguments.whole_number("steps", steps)
    seed = arguments.whole_number("seed", seed, minimum=0)
    trees.check_parameters(params)
    optimizer = optimizers.distributed(arguments.transformation("optimizer", optimizer), params)
    if tables is not None:
        optimizer = optimizers.by_rows(optimizer, params)
    workers = workers if isinstance(workers, Workers) else _spread(workers)
    batches = batch_source(data, workers.size, per_worker_batch_size, seed)
    job = Job(loss_fn, params, optimizer, batches, steps, key, tables)

    tolerant = optimizers.skips_nonfinite(optimizer, params)
    with Reporter(steps, progress, callback, tolerant) as reporter:
        result = in_lockstep.train(job, workers, reporter)
    if not jax.jit(trees.all_finite)(result.params):
        raise FloatingPointError(
            "The trained parameters are not finite: a gradient or an update overflowed. Lower the "
            "learning rate, clip the gradients, or wrap the optimizer in jaxdist.skip_nonfinite."
        )
    return result


def _spread(count: int | None) -> Workers:
    """`count` workers on as many devices as share them evenly."""
    if count is None:
        return Workers()
    count, devices = arguments.whole_number("workers", count), jax.devices()
    used = max(n for n in range(1, len(devices) + 1) if count % n == 0)
    return Workers(count, mesh=jax.sharding.Mesh(devices[:used], (DEFAULT_AXIS,)))
