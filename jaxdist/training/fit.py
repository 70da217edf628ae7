"""One call that trains a model across workers."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterable, Mapping

import jax
import numpy as np
import optax

from jaxdist.asynchronous.plan import Plan
from jaxdist.base import arguments, meshes, trees
from jaxdist.base.trees import Leaf, Tree
from jaxdist.data import BatchSource, batch_source
from jaxdist.freezing import Split, thaw
from jaxdist.iterables import Dealer
from jaxdist.job import Job
from jaxdist.sparse.program import Patterns, find_tables
from jaxdist.staleness import StalenessPolicy
from jaxdist.training import carrying, in_lockstep, on_ray, on_threads, optimizers, resuming
from jaxdist.training.interruption import Interruption
from jaxdist.training.progress import Progress
from jaxdist.training.protocol import CommunicationProtocol
from jaxdist.training.report import Reporter, Result, StepRecord
from jaxdist.training.saving import Checkpoints, check_model
from jaxdist.workers import Workers, spread


def fit(
    loss_fn: Callable[..., Tree],
    params: Tree,
    optimizer: optax.GradientTransformation,
    data: Tree | Iterable[Tree] | BatchSource,
    *,
    steps: int,
    workers: int | Workers | None = None,
    per_worker_batch_size: int | None = None,
    seed: int = 0,
    protocol: CommunicationProtocol | str = "synchronous",
    key: jax.Array | None = None,
    tables: Patterns | None = None,
    policy: StalenessPolicy | None = None,
    callback: Callable[[StepRecord], object] | None = None,
    progress: bool | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    engine: str = "threads",
    worker_resources: Mapping[str, float] | None = None,
    worker_timeout: float | None = None,
    has_aux: bool = False,
    model_state: Tree = None,
    opt_state: Tree = None,
) -> Result:
    """Trains `params` on `data` with several workers.

    The last step ends in an exchange, so no trailing work is lost. An optimizer that takes
    `value`, such as `reduce_on_plateau`, is given the loss.

    Args:
        loss_fn: `loss_fn(params, batch)`, or `loss_fn(params, batch, key)` if `key` is given,
            returning a scalar. `has_aux` and `model_state` add to that.
        params: The initial parameters. They are copied, and stay valid.
        optimizer: One of jaxdist's, or a plain optax optimizer, which is made `synchronous`.
        data: A tree of arrays, which is shuffled, split between workers and batched; a function
            `data(worker_id, start_step)` that returns an iterator of one worker's batches; or any
            other iterable of whole batches, which in lockstep are split between the workers and
            otherwise handed out in turn. A list is a tree.
        steps: Steps per worker. Outside lockstep the workers share `steps` × their number, so a
            fast one takes more, and optax schedules follow that total ÷ their number.
        workers: A count or a `Workers`. The default is one a device.
        per_worker_batch_size: For arrays only. The default is 32, or a worker's share if smaller.
        seed: Seeds the shuffling of arrays.
        protocol: A `CommunicationProtocol`, or its name.
        key: A PRNG key, from which `loss_fn` gets a new one for each worker and step.
        tables: Paths or globs of embedding tables. They get row gradients, as from
            `sparse_value_and_grad`, and the optimizer steps on those rows, as with `lazy`.
        policy: What to do about late workers, outside lockstep.
        callback: Called with a `StepRecord` after each step, on the calling thread.
        progress: Whether to show a progress bar. By default, on a terminal and in a notebook.
        checkpoint_dir: A folder to save the run in. The same call, run again, resumes from it.
        checkpoint_every: Steps between checkpoints. By default only the end is saved.
        engine: Runs the parameter-server protocol on "threads", or on your running "ray".
        worker_resources: Ray resources for each worker, such as `{"CPU": 4, "GPU": 1}`.
        worker_timeout: Seconds that a Ray worker may go without calling the server before it is
            replaced as hung, or `math.inf`. The limit grows if workers prove to need longer. By
            default it is ten times the longest that one has needed, and at least two minutes.
        has_aux: Whether `loss_fn` returns `loss, aux`. The callback gets the workers' mean `aux`.
        model_state: What the model changes itself, such as batch statistics and dropout keys. Each
            worker keeps its own. `loss_fn(params, state, batch[, key])` then returns
            `loss, new_state`, or with `has_aux`, `loss, (new_state, aux)`.
        opt_state: A `Result.opt_state` to carry on from, or the state of the plain inner
            optimizer. `steps` then counts further steps. Schedules, keys and the place in the
            data go on from the state's step.

    Returns:
        The trained model, the optimizer's state, the losses and the metrics.

    Raises:
        FloatingPointError: If the loss or the model stops being finite. A non-finite loss is let
            pass if the optimizer has `skip_nonfinite` or `optax.apply_if_finite` in it.
        KeyboardInterrupt: On Ctrl-C, after saving to any `checkpoint_dir`. Its `result` is the run
            so far. With a `checkpoint_dir`, SIGTERM does the same with `SystemExit`.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> x = jnp.linspace(-1, 1, 256)
        >>> loss = lambda w, batch: jnp.mean((w * batch[0] - batch[1]) ** 2)
        >>> tx = jaxdist.local_sgd(optax.sgd(0.5), sync_every=10)
        >>> result = jaxdist.fit(loss, 0.0, tx, (x, 3 * x), steps=40)
        >>> round(float(result.params), 3), result.metrics["exchanges"]
        (3.0, 4)
    """
    protocol = CommunicationProtocol(protocol)
    lockstep = protocol is CommunicationProtocol.SYNCHRONOUS
    _check_engine(
        protocol, engine, policy, worker_resources=worker_resources, worker_timeout=worker_timeout
    )
    if worker_timeout is not None:
        worker_timeout = arguments.number_between("worker_timeout", worker_timeout, 0, closed="]")
    for name, function in {"loss_fn": loss_fn, "callback": callback or print}.items():
        if not callable(function):
            raise TypeError(f"{name} must be a function, but got {function!r}.")
    steps = arguments.whole_number("steps", steps)
    seed = arguments.whole_number("seed", seed, minimum=0)
    if checkpoint_every is not None:
        arguments.whole_number("checkpoint_every", checkpoint_every)
        if checkpoint_dir is None:
            raise ValueError("checkpoint_every needs a folder to write to. Pass checkpoint_dir.")
    optimizer, mask = thaw(arguments.transformation("optimizer", optimizer))
    given, split = params, Split(mask, params)
    params, frozen = split.trainable(given), split.frozen(given)
    trees.check_parameters(params)
    params = jax.tree.map(_as_array, params)
    optimizer = optimizers.distributed(optimizer, params)
    if tables is not None:
        find_tables(params, tables)
        optimizer = optimizers.by_rows(optimizer, params)
    workers = workers if isinstance(workers, Workers) else spread(workers)
    if not lockstep and workers.mesh.size > len(set(workers.devices)):
        warnings.warn(
            f"Under {protocol} a worker has one device, so the model is not sharded over the other "
            f"axes of {workers}. Use protocol='synchronous' for a sharded model.",
            stacklevel=2,
        )
    batches = batch_source(data, workers.size, per_worker_batch_size, seed)
    tolerant = optimizers.skips_nonfinite(optimizer, params)
    context = jax.sharding.get_mesh()
    if not context.empty:  # a step cannot close over arrays of that mesh, and threads have none
        key = meshes.off_mesh(key)
        params, frozen = (params, frozen) if lockstep else meshes.off_mesh((params, frozen))
        model_state = model_state if lockstep else meshes.off_mesh(model_state)
    first_step = 0
    if opt_state is not None:
        with meshes.no_context():
            opt_state, first_step = carrying.carried(optimizer, params, opt_state)
            batches = carrying.placed(batches, opt_state, first_step, workers.size)
            opt_state = opt_state if lockstep else carrying.of_one_worker(opt_state, params)
    job = Job(
        *(loss_fn, params, optimizer, batches, first_step + steps, key, tables, tolerant),
        *(split, frozen, arguments.instance("has_aux", has_aux, bool)),
        *(model_state, opt_state, first_step),
    )
    plan = None if lockstep else Plan.of(job, workers.size, policy or StalenessPolicy())
    if isinstance(batches, Dealer) and engine == "ray":
        raise ValueError(
            "An iterable stays in this process, and Ray's workers read their own data. Pass arrays "
            "or a function data(worker_id, start_step)."
        )

    if split and callback is not None:
        callback = _with_frozen(callback, lambda model: split.join(model, given))

    with (
        meshes.no_context(),
        contextlib.closing(batches) if isinstance(batches, Dealer) else contextlib.nullcontext(),
        Interruption(saves=checkpoint_dir is not None) as interruption,
        Reporter(job.steps, progress, callback, context, interruption) as reporter,
    ):
        checkpoints = None
        if checkpoint_dir is not None:
            checkpoints = Checkpoints(checkpoint_dir, checkpoint_every, lockstep, reporter)
        if plan is None:
            result = in_lockstep.train(job, workers, reporter, checkpoints)
        else:
            run = Progress(plan, reporter, checkpoints)
            lock_free = plan.rule.lock_free() if protocol == "asynchronous" else None
            if engine == "ray":
                result = on_ray.train(worker_resources, worker_timeout, run)
            elif lock_free:
                result = on_threads.train(*resuming.lock_free(run.plan, lock_free, run), run)
            else:
                result = on_threads.train(
                    *resuming.with_server(run.plan, workers.devices, run), run
                )
        check_model(result.params)
    model, model_state = meshes.rehomed((result.params, result.model_state), context)
    result = dataclasses.replace(result, params=split.join(model, given), model_state=model_state)
    if interruption.error:
        interruption.error.result = result  # type: ignore[attr-defined]
        raise interruption.error
    return result


def _as_array(leaf: Leaf) -> Leaf:
    """Some optimizers' `init` takes no Python number."""
    return np.asarray(leaf, trees.dtype_of(leaf)) if isinstance(leaf, float) else leaf


def _with_frozen(
    callback: Callable[[StepRecord], object], whole: Callable[[Tree], Tree]
) -> Callable[[StepRecord], object]:
    return lambda record: callback(
        dataclasses.replace(record, eval_params=lambda: whole(record.eval_params()))
    )


def _check_engine(
    protocol: CommunicationProtocol, engine: str, policy: object, **for_ray: object
) -> None:
    arguments.one_of("engine", engine, ("threads", "ray"))
    if engine == "ray" and protocol is not CommunicationProtocol.PARAMETER_SERVER:
        raise ValueError(f"engine='ray' cannot run {protocol}. Pass protocol='parameter_server'.")
    for name, value in for_ray.items():
        if value is not None and engine != "ray":
            raise ValueError(f"{name} applies only to engine='ray'. Leave it out.")
    if policy is not None:
        arguments.instance("policy", policy, StalenessPolicy)
    if protocol is CommunicationProtocol.SYNCHRONOUS:
        if policy not in (None, StalenessPolicy()):
            raise ValueError("In lockstep nothing is late. Leave policy out, or change protocol.")
    elif jax.process_count() > 1:
        raise ValueError(
            f"Under jax.distributed, {protocol} would train a separate model in each process. Use "
            "protocol='synchronous', or engine='ray' from a single process."
        )
