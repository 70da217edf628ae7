"""What every transformation must do under every kind of map. A new one is one more line."""

import jax
import jax.numpy as jnp
import numpy as np
import numpy_models as model
import optax
import pytest
from support import MAPS, collectives_in, counting_compilations, run, stack, stepper

import jaxdist
from jaxdist import codecs

WORKERS, STEPS = 4, 7
ADAM = optax.adam(0.1, eps=1e-4)  # large enough for float16


def nesterov():
    return model.Sgd(0.7, 0.9, nesterov=True)


CASES = {
    "synchronous": (jaxdist.synchronous(ADAM), lambda: model.Synchronous(model.Adam(0.1))),
    "elastic": (
        jaxdist.elastic_averaging(optax.sgd(0.1, 0.5), sync_every=2),
        lambda: model.Elastic(model.Sgd(0.1, 0.5), 2),
    ),
    "local_sgd": (jaxdist.local_sgd(ADAM, sync_every=3), lambda: model.Local(model.Adam(0.1), 3)),
    "warm-up": (
        jaxdist.local_sgd(ADAM, sync_every=3, warmup_steps=2),
        lambda: model.Local(model.Adam(0.1), 3, warmup=2),
    ),
    "diloco": (
        jaxdist.diloco(ADAM, sync_every=3),
        lambda: model.Local(model.Adam(0.1), 3, nesterov),
    ),
    "streaming": (
        jaxdist.diloco(ADAM, sync_every=2, fragments=2),
        lambda: model.Local(model.Adam(0.1), 2, nesterov, groups=(slice(2, 8), slice(0, 2))),
    ),
    "gradient_sharing": (
        jaxdist.gradient_sharing(optax.sgd(0.3, 0.5), codec=codecs.threshold(0.25, density=None)),
        lambda: model.Sharing(model.Sgd(0.3, 0.5), 0.25),
    ),
    "hogwild": (jaxdist.hogwild(ADAM), lambda: model.Summed(model.Adam(0.1))),
    "delayed": (
        jaxdist.delayed(ADAM, delay=[0, 1, 2, 3], compensation=jaxdist.staleness.inverse),
        lambda: model.Delayed(model.Adam(0.1), [0, 1, 2, 3], factors=[1, 1, 1 / 2, 1 / 3]),
    ),
    "accumulate": (
        jaxdist.accumulate(jaxdist.synchronous(ADAM), 3),
        lambda: model.Accumulated(model.Synchronous(model.Adam(0.1)), 3),
    ),
    "skip_nonfinite": (
        jaxdist.skip_nonfinite(jaxdist.diloco(ADAM, sync_every=2)),
        lambda: model.Skipping(model.Local(model.Adam(0.1), 2, nesterov)),
    ),
}
EVERY_STEP = {"synchronous", "gradient_sharing", "hogwild", "delayed"}

each_case = pytest.mark.parametrize("case", CASES)


def as_tree(flat):
    return {"b": flat[..., :2], "w": flat[..., 2:].reshape(*flat.shape[:-1], 3, 2)}


def as_flat(tree):
    return np.concatenate([tree["b"], np.reshape(tree["w"], (*tree["b"].shape[:-1], 6))], -1)


def problem(case):
    """A start, each worker's target on each step, and where the NumPy model ends up."""
    rng = np.random.default_rng(0)
    start = rng.normal(size=8).astype("f4")
    targets = rng.normal(size=(STEPS, WORKERS, 8)).astype("f4")
    if case == "skip_nonfinite":
        targets[2, 1, 5] = np.nan
    reference, x = CASES[case][1](), np.tile(start.astype(float), (WORKERS, 1))
    for target in targets:
        x = reference.step(x, x - target)
    return as_tree(start), targets, reference, x


def training_step(tx):
    def loss(params, target):
        return optax.tree.norm(optax.tree.sub(params, as_tree(target)), squared=True) / 2

    return lambda params, state, target: stepper(tx)(params, state, jax.grad(loss)(params, target))


def assert_matches(params, state, reference, x):
    np.testing.assert_allclose(as_flat(params), x, atol=2e-5)
    evaluated = as_flat(jaxdist.eval_params(state, params))
    np.testing.assert_allclose(evaluated, reference.evaluated(x), atol=2e-5)
    assert jaxdist.metrics(state)["exchanges"] == reference.exchanges


@each_case
@pytest.mark.parametrize("kind", MAPS)
def test_follows_the_equations_and_is_traced_once(case, kind):
    start, targets, reference, x = problem(case)
    tx = CASES[case][0]
    step = MAPS[kind](training_step(tx), WORKERS)
    params, state = MAPS[kind](lambda params: (params, tx.init(params)), WORKERS)(
        stack(start, WORKERS)
    )
    with counting_compilations() as compilations:
        for target in targets:
            params, state = step(params, state, target)
    assert len(compilations) == 1
    assert_matches(params, state, reference, x)


@each_case
@pytest.mark.parametrize("kind", ["pmap", "shard_map checked", "Workers crowded"])
def test_runs_in_a_scan_with_init_inside_the_map(case, kind):
    start, targets, reference, x = problem(case)
    tx = CASES[case][0]

    def train(params, targets):
        def body(carry, target):
            return training_step(tx)(*carry, target), None

        return jax.lax.scan(body, (params, tx.init(params)), targets)[0]

    params, state = MAPS[kind](train, WORKERS)(stack(start, WORKERS), targets.swapaxes(0, 1))
    assert_matches(params, state, reference, x)


@each_case
@pytest.mark.parametrize("kind", ["pmap", "shard_map checked", "Workers", "Workers crowded"])
def test_collectives_stay_in_the_exchange_branch(case, kind):
    start, targets, _, _ = problem(case)
    tx = CASES[case][0]
    step = MAPS[kind](training_step(tx), WORKERS)
    found = collectives_in(step, *stack((start, tx.init(start)), WORKERS), targets[0])
    unguarded = [size for _, size, guarded in found if not guarded]
    assert found
    if case in EVERY_STEP:
        assert len(unguarded) == len(found)
    else:
        assert unguarded == ([4] if case == "skip_nonfinite" else [])


@each_case
def test_any_tree_keeps_its_types(case):
    tx = CASES[case][0]
    with jax.enable_x64():
        params = {
            "dtypes": [jnp.ones(3, dtype) for dtype in ("bfloat16", "f2", "f4", "f8")],
            "odd": (jnp.ones((), "f4"), jnp.ones((0, 2), "f4"), None),
        }
        before = stack((params, tx.init(params)), WORKERS)
        after = run(tx, params, [stack(params, WORKERS)] * 3)
        assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, before)
        evaluated = jaxdist.eval_params(after[1], after[0])
        assert jax.tree.map(jax.typeof, evaluated) == jax.tree.map(jax.typeof, params)
        assert all((leaf < 1).all() for leaf in jax.tree.leaves(evaluated))


@each_case
def test_parameters_and_state_can_be_donated_straight_after_init(case):
    tx, params = CASES[case][0], {"w": jnp.ones(3)}

    def step(params, state):
        result = MAPS["vmap"](stepper(tx), WORKERS)(*stack((params, state, params), WORKERS))
        return jax.tree.map(lambda x: x[0], result)

    _, state = jax.jit(step, donate_argnums=(0, 1))(params, tx.init(params))
    assert params["w"].is_deleted()
    assert jaxdist.metrics(state).get("micro_steps", jaxdist.metrics(state)["steps"]) == 1


@each_case
def test_an_unbound_axis_is_named(case):
    tx = CASES[case][0]
    with pytest.raises(ValueError, match=r"axis 'workers' is not bound.*axis_name=None"):
        tx.update(jnp.ones(2), tx.init(jnp.ones(2)), jnp.ones(2))


@each_case
def test_a_mismatched_gradient_is_named(case):
    tx, params = CASES[case][0], {"w": jnp.ones((3, 2))}
    with pytest.raises(ValueError, match=r"Leaf w is \(3, 1\) in the gradients but \(3, 2\)"):
        run(tx, params, [{"w": jnp.ones((WORKERS, 3, 1))}])
