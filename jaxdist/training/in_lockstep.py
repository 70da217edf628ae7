"""`fit` under the synchronous protocol."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist import extras
from jaxdist.base import abstract, meshes, trees
from jaxdist.base.collectives import DEFAULT_AXIS, Group
from jaxdist.base.trees import Tree
from jaxdist.checkpoint import resize
from jaxdist.checkpoint.stored import Stored
from jaxdist.inspection import eval_params, evaluation_point, merged, metrics
from jaxdist.job import Job
from jaxdist.lockstep import closing, starting, witness
from jaxdist.state import find_states, holds_work
from jaxdist.training import audit, carrying, optimizers
from jaxdist.training.feeding import Feed
from jaxdist.training.losses import SLOTS, Losses
from jaxdist.training.report import Reporter, Result, Views
from jaxdist.training.saving import Checkpoints, check_model
from jaxdist.workers import Workers

_END = object()


class _State(NamedTuple):
    params: Tree
    opt_state: Tree
    model_state: Tree
    taken: jax.Array


def train(
    job: Job, workers: Workers, reporter: Reporter, checkpoints: Checkpoints | None
) -> Result:
    audit.check_centers(job.optimizer, job.params)
    feed, interruption = Feed(job, workers), reporter.interruption
    step_fn = workers.map(functools.partial(_step, job, workers, feed)).lean  # type: ignore[attr-defined]
    stored, start, batches = _starting_point(job, workers, feed, checkpoints)
    state = _State._make((*_first_state(job, workers, stored), workers.replicate(start)))
    is_last = {flag: workers.place(np.full(len(workers.local), flag)) for flag in (False, True)}
    frozen = workers.replicate(job.frozen) if job.split else None
    ring = workers.replicate(np.zeros(SLOTS + 1))
    views = Views(
        lambda: evaluation_point(state.opt_state, eval_params(state.opt_state, state.params)),
        lambda: metrics(state.opt_state),
        lambda: merged(state.model_state),
    )
    losses = Losses(job, workers, reporter, views, start)

    def save(step: int, state: _State) -> None:
        assert checkpoints is not None
        losses.collect()
        check_model(state.params)
        own = {} if job.model_state is None else {"model_state": state.model_state}
        facts = {"step": step, "workers": workers.size}
        checkpoints.write([step] * workers.size, {"state": state[:2], **own}, facts)

    batch, following, every = next(batches), next(batches), checkpoints and checkpoints.every
    for step in itertools.count(start + 1):
        last, before, unflushed, failure = following is _END, ring, None, None
        if checkpoints and last:
            # The same call resumes from before this step; a longer one from after it, unflushed.
            losses.read(step - 1, ring)
            save(step - 1, state)
            unflushed, *_ = step_fn(
                jax.tree.map(jnp.copy, state), ring, batch, is_last[False], frozen
            )
        exchanges = audit.exchanges(state.opt_state) if last else []
        state, ring, aux = step_fn(state, ring, batch, is_last[last], frozen)
        interruption.holding = True
        try:  # while the devices work
            batch, following = following, last or interruption.fetch(batches)
        except Exception as error:
            failure = error
        due = last or (every and step % every == 0)
        if due or reporter.callback:
            losses.read(step, ring, aux)
        else:
            losses.keep_up(step - 1, before)
        stops = not last and (interruption.is_due(step) or reporter.stopped)
        if stops:
            losses.read(step, ring)
        if checkpoints and (due or stops):
            save(step, unflushed or state)
        lost = (
            last
            and optimizers.is_wrapped(job.optimizer)
            and audit.flush_was_lost(exchanges, state.opt_state)
        )
        if lost or (stops and holds_work(state.opt_state)):
            state = workers.map(functools.partial(_close, job))(state, ring)
        if last or stops:
            break
        if failure:
            raise failure

    losses.collect()
    model = eval_params(state.opt_state, state.params)
    return reporter.result(model, state.opt_state, views.metrics(), views.model_state())


def _starting_point(
    job: Job, workers: Workers, feed: Feed, checkpoints: Checkpoints | None
) -> tuple[Stored | None, int, Iterator[Tree]]:
    """The latest checkpoint that a batch follows, since a run must end in a step to be closed."""
    usable = checkpoints.usable(job, 1, below=job.steps) if checkpoints else iter(())
    for stored in itertools.chain([next(usable, None)], usable):
        start = stored.facts["step"] if stored else job.first_step
        resumed = checkpoints.resume(job, stored, [start] * workers.size) if checkpoints else job
        batches = feed.starting_at(resumed, start)
        if (first := next(batches, _END)) is not _END:
            return stored, start, itertools.chain([first], batches, [_END])
    raise ValueError(
        f"A worker ran out of data after {start} of {job.steps} steps. "
        "data, or data(worker_id, start_step), must yield more."
    )


def _first_state(job: Job, workers: Workers, stored: Stored | None) -> Tree:
    if stored:
        return _read(job, workers, stored)
    model_state = _dealt(job.model_state, workers)
    if job.opt_state is None:
        return *workers.replicate((job.params, job.optimizer.init(job.params))), model_state
    if not (first := find_states(job.opt_state)[0]).stacked:
        params, opt_state = workers.replicate((job.params, job.opt_state))
    else:
        params, opt_state = workers.replicate(job.params), job.opt_state
        if (count := len(first.leaves["step",])) != workers.size:
            stacked = jax.tree.map(lambda x: jnp.stack([jnp.asarray(x)] * count), job.params)
            _, opt_state = resize(stacked, opt_state, workers)
        places = jax.tree.map(lambda x: x.sharding, _like(job, workers)[1])
        opt_state = jax.tree.map(jnp.copy, jax.device_put(opt_state, places))
    return params, carrying.centered(opt_state, params), model_state


def _like(job: Job, workers: Workers) -> Tree:
    params = jax.tree.map(abstract.described, job.params)
    return workers.replicate((params, abstract.also_abstract(job.optimizer.init)(params)))


def _read(job: Job, workers: Workers, stored: Stored) -> Tree:
    like, model_state = _like(job, workers), _dealt(job.model_state, workers)
    if (count := stored.facts["workers"]) == workers.size:
        return *stored.read("state", like), stored.read("model_state", model_state)

    def recounted(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        shape = (count, *leaf.shape[1:])
        spec = meshes.fitted(leaf.sharding.spec, shape, workers.mesh)
        return jax.ShapeDtypeStruct(
            shape, leaf.dtype, sharding=jax.NamedSharding(workers.mesh, spec)
        )

    params, opt_state = stored.read("state", jax.tree.map(recounted, like))
    model_state = merged(stored.read("model_state", jax.tree.map(recounted, model_state)))
    return *resize(params, opt_state, workers), _dealt(model_state, workers)


def _dealt(model_state: Tree, workers: Workers) -> Tree:
    keys = meshes.off_mesh([x for x in jax.tree.leaves(model_state) if trees.is_key(x)])

    def with_own_keys(state: Tree) -> Tree:
        own = iter(Job.own_state(keys, Group((DEFAULT_AXIS,)).index()))
        return trees.map_keys(lambda _: next(own), state)

    stacked = workers.replicate(model_state) if jax.tree.leaves(model_state) else model_state
    return workers.map(with_own_keys)(stacked) if keys else stacked


def _step(
    job: Job,
    workers: Workers,
    feed: Feed,
    state: _State,
    ring: jax.Array,
    batches: Tree,
    is_last: jax.Array,
    frozen: Tree,
) -> tuple[_State, jax.Array, Tree]:
    (params, opt_state, model_state, taken), job = state, job.with_frozen(frozen)
    _check_connected(opt_state, workers)
    request = model_state, feed.pick(batches, taken), Group((DEFAULT_AXIS,)).index(), taken
    (loss, (model_state, aux)), grads = job.loss_and_grads(params, *request)
    wrapped, before, fault = optimizers.is_wrapped(job.optimizer), opt_state, ring[SLOTS]
    if wrapped:
        grads, opt_state = audit.bad_for_all(grads, before), witness.called(before, params)
    with starting.assured():
        updates, opt_state = extras.offering(
            optimizers.extra_for(job.optimizer, loss) | {"flush": is_last},
            lambda extra: job.optimizer.update(grads, opt_state, params, **extra),
        )
    params = optax.apply_updates(params, updates)
    if wrapped:
        opt_state, found = audit.audited(before, opt_state, updates, params)
        ring = jnp.where(jnp.arange(SLOTS + 1) == SLOTS, jnp.where(fault > 0, fault, found), ring)
    ring = jnp.where(jnp.arange(SLOTS + 1) == taken % SLOTS, loss.astype(ring.dtype), ring)
    return _State(params, opt_state, model_state, taken + 1), ring, aux


def _close(job: Job, state: _State, ring: jax.Array) -> _State:
    updates, opt_state = extras.offering(
        optimizers.extra_for(job.optimizer, ring[(state.taken - 1) % SLOTS]),
        functools.partial(closing.close, job.optimizer, state.opt_state, state.params),
    )
    return state._replace(params=optax.apply_updates(state.params, updates), opt_state=opt_state)


def _check_connected(opt_state: Tree, workers: Workers) -> None:
    axes = tuple(axis for state in find_states(opt_state) if state.is_rule for axis in state.axes)
    if Group(axes).size < workers.size:
        raise ValueError(
            f"The optimizer communicates over axis_name={axes or None}, which does not span the "
            f"{workers.size} workers, so they would train apart. Leave axis_name at its default."
        )
