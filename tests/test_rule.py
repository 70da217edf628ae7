"""Rules know no driver: a serial asynchronous one, written here, runs them unchanged."""

import jax.numpy as jnp
import numpy as np
import optax
from support import run

import jaxdist
from jaxdist.lockstep import driver_of

GRADS = np.random.default_rng(0).normal(size=(6, 3, 4)).astype("f4")  # step, worker, entry


def take_turns(tx):
    """Workers step one after another, each exchanging with the center as it then stands."""
    rule, workers, center = driver_of(tx).rule, GRADS.shape[1], jnp.zeros(4)
    shared, total, count = rule.init_shared(center), 0, 0
    states = [(center, center, rule.init_local(center))] * workers
    for step, worker in np.ndindex(GRADS.shape[:2]):
        x, anchor, local = states[worker]
        context = jaxdist.Context(step + 1, worker, workers)
        update, local = rule.step(local, x, GRADS[step, worker], context)
        if rule.due(context.step):
            contribution = rule.meet(center, rule.send(x, update, anchor, context), context)
            total, count = total + contribution, count + 1
            if count == workers or not rule.commits_in_rounds:
                change, shared = rule.commit(shared, center, total, count, context)
                center, total, count = center + change, 0, 0
            anchor = rule.interim(center, total, context)
            update = rule.receive(x, update, contribution, anchor, context)
        states[worker] = (x + update, anchor, local)
    return center


def test_synchronous_becomes_downpour():
    center = take_turns(jaxdist.synchronous(optax.sgd(0.1)))
    np.testing.assert_allclose(center, -0.1 * GRADS.sum((0, 1)), atol=1e-6)


def test_elastic_averaging_becomes_asynchronous():
    x, center = np.zeros((3, 4)), np.zeros(4)
    for step, worker in np.ndindex(6, 3):
        pull = 0.3 * (x[worker] - center) * (step % 2)
        x[worker] += -0.1 * GRADS[step, worker] - pull
        center += pull
    tx = jaxdist.elastic_averaging(optax.sgd(0.1), sync_every=2)
    np.testing.assert_allclose(take_turns(tx), center, atol=1e-6)


def test_a_round_of_arrivals_is_one_diloco_step():
    center = take_turns(jaxdist.diloco(optax.sgd(0.1), sync_every=6))
    np.testing.assert_allclose(center, -0.7 * 1.9 * 0.1 * GRADS.sum(0).mean(0), atol=1e-6)


def test_a_users_own_rule_runs_in_lockstep():
    class MajorityVote(jaxdist.Rule):
        def send(self, params, update, anchor, context):
            return jnp.sign(update)

        def commit(self, shared, center, total, count, context):
            return -jnp.sign(total), shared

    params, _ = run(jaxdist.from_rule(MajorityVote()), jnp.zeros(4), GRADS)
    np.testing.assert_array_equal(params[0], -np.sign(np.median(GRADS, 1)).sum(0))
