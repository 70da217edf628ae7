import json
import os
import pickle
import shutil
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from stored_runs import ADAM, FIXTURES, METHODS, RUNS, START, fit
from support import run, stepper

import jaxdist
from jaxdist import checkpoint, codecs


def assert_identical(got, wanted):
    def bits(x):
        return np.asarray(jax.random.key_data(x) if jaxdist.trees.is_key(x) else x)

    jax.tree.map(
        lambda x, y: np.testing.assert_array_equal(bits(x), bits(y), strict=True), got, wanted
    )


def test_a_restored_run_keeps_its_place_in_the_period(tmp_path, monkeypatch):
    workers, tx = (
        jaxdist.Workers(4),
        jaxdist.diloco(optax.noisy_sgd(0.1, key=jax.random.key(0)), sync_every=4),
    )
    params = {"w": jnp.ones(3, "bfloat16"), "void": jnp.ones((0, 2))}
    step = workers.map(lambda state: stepper(tx)(*state, state[0]), donate=False)
    states = [workers.replicate((params, tx.init(params)))]
    for _ in range(8):
        states.append(step(states[-1]))
    checkpoint.save(tmp_path, states[2])
    checkpoint.save(tmp_path, states[6])
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    restored = checkpoint.restore(tmp_path, states[0])
    assert restored[0]["w"].sharding == states[0][0]["w"].sharding
    assert jaxdist.metrics(step(restored))["exchanges"] == 1
    assert_identical(step(step(restored)), states[8])
    assert len(os.listdir(tmp_path)) == 1


@pytest.mark.parametrize(
    "name", ["wrapped", "diloco", "diloco-server", "hogwild-threads", "gradient_sharing-threads"]
)
@pytest.mark.slow
def test_the_same_call_resumes_and_a_longer_one_goes_on(tmp_path, name):
    def crash(record):
        assert record.step < 6

    with pytest.raises(AssertionError):
        fit(name, steps=9, checkpoint_dir=tmp_path, checkpoint_every=3, callback=crash)
    for steps in (9, 9, 11):
        seen = []
        resumed = fit(
            name,
            steps=steps,
            checkpoint_dir=tmp_path,
            callback=lambda r, seen=seen: seen.append(r.step),
        )
        unbroken = fit(name, steps=steps)
        np.testing.assert_allclose(resumed.losses, unbroken.losses, rtol=1e-5)
        np.testing.assert_allclose(resumed.params["table"], unbroken.params["table"], atol=1e-6)
        if RUNS[name][1] == "synchronous":
            assert_identical(
                (resumed.params, resumed.opt_state), (unbroken.params, unbroken.opt_state)
            )
        assert resumed.metrics["bytes_sent"] == unbroken.metrics["bytes_sent"]
        assert 1 not in seen
    with pytest.raises(ValueError, match="past the end"):
        fit(name, steps=4, checkpoint_dir=tmp_path)


@pytest.mark.parametrize(
    "fixture", sorted(FIXTURES.glob("v*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_checkpoints_of_every_release_open(tmp_path, fixture):
    shutil.copytree(fixture, tmp_path / "run")
    seen = []
    resumed = fit(
        fixture.name,
        steps=9,
        checkpoint_dir=tmp_path / "run",
        callback=lambda r: seen.append(r.step),
    )
    unbroken = fit(fixture.name, steps=9)
    assert seen == [7, 8, 9]
    np.testing.assert_allclose(resumed.params["table"], unbroken.params["table"], atol=1e-5)


def test_every_method_has_a_stored_checkpoint():
    assert {path.name for path in FIXTURES.glob("v1/*")} >= set(RUNS)


GRADS = np.random.default_rng(0).normal(size=(6, 4, 8)).astype("f4")


@pytest.mark.parametrize("count", [2, 8])
def test_resize_keeps_the_center_and_the_outer_state_exactly(count):
    tx = jaxdist.diloco(ADAM, sync_every=4)
    params, state = run(tx, jnp.zeros(8), GRADS)
    new_params, new = checkpoint.resize(params, state, count)
    for got, was in [
        (new_params, state.center),
        (new.center, state.center),
        (new.shared[0][0].trace, state.shared[0][0].trace),
    ]:
        np.testing.assert_array_equal(got, np.tile(was[0], (count, 1)))
    np.testing.assert_allclose(new.local[0].mu[-1], state.local[0].mu.mean(0), atol=1e-6)


@pytest.mark.parametrize("count", [2, 8])
@pytest.mark.parametrize(
    ("tx", "share"),
    [
        (jaxdist.synchronous(optax.sgd(1.0), codec=codecs.top_k(0.25)), 1 / 4),
        (jaxdist.gradient_sharing(optax.sgd(1.0), codec=codecs.top_k(0.25), reduce="sum"), 1),
        (jaxdist.delayed(optax.sgd(1.0), delay=3), 1 / 4),
    ],
)
def test_resize_keeps_the_effect_of_what_was_held_back(tx, share, count):
    params, state = checkpoint.resize(*run(tx, jnp.zeros(8), GRADS), count)
    step = jaxdist.Workers(count).map(stepper(tx), donate=False)
    for _ in range(4):
        params, state = step(params, state, np.zeros((count, 8), "f4"))
    np.testing.assert_allclose(params[0], -share * GRADS.sum((0, 1)), atol=1e-5)


@pytest.mark.parametrize("name", ["local_sgd", "local_sgd-server", "hogwild-threads"])
@pytest.mark.slow
def test_fit_resumes_with_another_worker_count(tmp_path, name):
    first = fit(name, steps=8, workers=4, checkpoint_dir=tmp_path)
    second = fit(name, steps=40, workers=2, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(second.losses[:32], first.losses)
    assert second.losses[-16:].mean() < first.losses[:16].mean() / 2


@pytest.mark.parametrize("workers", [4, 2])
def test_an_open_round_survives_a_checkpoint(tmp_path, workers):
    def train(steps, workers):
        def data(worker_id, start_step):  # all of it worker 0's, whose three Δs leave a round open
            return [np.float32(1)] * (12 - start_step if worker_id == 0 and steps == 3 else 0)

        tx = jaxdist.diloco(optax.sgd(1.0), sync_every=4)
        options = {"protocol": "asynchronous", "checkpoint_dir": tmp_path}
        return jaxdist.fit(
            lambda w, x: w * x, 0.0, tx, data, steps=steps, workers=workers, **options
        )

    assert train(3, 4).params == pytest.approx(-0.7 * 1.9 * 12 / 4)
    assert train(12 // workers, workers).params == pytest.approx(-0.7 * 1.9 * 12 / 4)


def stored_state(method="elastic_averaging", workers=2, params=START):
    return jaxdist.Workers(workers).replicate((params, METHODS[method].init(params)))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"method": "local_sgd"}, "jaxdist:elastic_averaging is .* there, but missing here"),
        ({"workers": 4}, r"\(2,\).* there, but .*\(4,\).*resize"),
        ({"params": {**START, "bias": np.zeros(5, "f4")}}, r"bias is \(\(2, 4\)"),
    ],
)
def test_another_model_or_method_is_refused(tmp_path, like, message):
    checkpoint.save(tmp_path, stored_state())
    with pytest.raises(ValueError, match=message):
        checkpoint.restore(tmp_path, stored_state(**like))


def test_a_newer_format_is_refused(tmp_path):
    params, state = like = stored_state()
    checkpoint.save(
        tmp_path, (params, state._replace(tag=jax.tree.map(lambda v: v + 1, state.tag)))
    )
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        checkpoint.restore(tmp_path, like)
    (manifest,) = tmp_path.glob("*/manifest/metadata")
    manifest.write_text(json.dumps({"format": 7}))
    with pytest.raises(ValueError, match="format version 7"):
        checkpoint.restore(tmp_path, like)


def test_a_truncated_checkpoint_is_named_and_the_one_before_still_works(tmp_path):
    whole = fit("diloco", steps=4, checkpoint_dir=tmp_path)
    for path in (tmp_path / "jaxdist_4/state").rglob("d/*"):
        os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(ValueError, match=r"jaxdist_4 is damaged.*Delete"):
        fit("diloco", steps=6, checkpoint_dir=tmp_path)
    shutil.rmtree(tmp_path / "jaxdist_4")
    assert_identical(fit("diloco", steps=4, checkpoint_dir=tmp_path).params, whole.params)


def test_a_missing_checkpoint_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        checkpoint.restore(tmp_path / "nothing", START)
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(ImportError, match="orbax-checkpoint"):
        checkpoint.save(tmp_path, START)
