"""The parameter server on a real Ray, with actors killed along the way."""

import itertools
import os
import signal
import sys

import jax
import method_cases
import network
import numpy as np
import optax
import pytest
import support

import jaxdist
from jaxdist import codecs
from jaxdist.asynchronous.plan import Plan
from jaxdist.asynchronous.server import Push
from jaxdist.cluster.actors import Caller, Dismissed, ServerActor
from jaxdist.job import Job

SGD = optax.sgd(1.0)
on_ray = [pytest.mark.slow, pytest.mark.skipif(not network.SANDBOXED, reason="needs tests/sandbox")]


@pytest.fixture(scope="module", params=[pytest.param("", marks=on_ray)])
def ray():
    pytest.importorskip("ray")
    with network.local_ray(cpus=2) as ray:
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        for helpers in (method_cases, support):
            ray.cloudpickle.register_pickle_by_value(helpers)
        yield ray


def own_entry(worker_id, start_step):
    return itertools.repeat(np.eye(2, dtype="f4")[worker_id])


def count_steps(data=own_entry, optimizer=SGD, **options):
    """With plain SGD, entry i of the model ends as the number of worker i's pushes applied."""
    options = {
        "steps": 200,
        "workers": 2,
        "protocol": "parameter_server",
        "engine": "ray",
        **options,
    }
    return jaxdist.fit(lambda w, batch: -w @ batch, np.zeros(2, "f4"), optimizer, data, **options)


def assert_books_balance(result, total=400):
    assert result.params.tolist() == result.metrics["steps_per_worker"]
    assert np.bincount(result.loss_workers, minlength=2).tolist() == result.params.tolist()
    assert result.params.sum() == total


def test_a_repeated_or_outdated_call_changes_nothing():
    job = Job(None, 0.0, jaxdist.synchronous(SGD), None, 9, None, None, False)
    server = ServerActor(Plan.of(job, 1, jaxdist.StalenessPolicy()), {})
    server.start(9, [0], 9, None)
    server.replace(0, 1)
    server.claim(Caller(0, 1, 1), [], 3)
    server.push(Caller(0, 1, 2), [0.5], Push(0, 1, 0, 1.0))
    with pytest.raises(Dismissed):
        server.push(Caller(0, 1, 2), [0.5], Push(0, 1, 0, 1.0))
    assert server.replace(0, 2) == 1
    with pytest.raises(Dismissed):
        server.push(Caller(0, 1, 3), [0.5], Push(0, 1, 0, 1.0))
    assert (server.model(), server.claim(Caller(0, 2, 1), [], 99)) == (-1, range(1, 9))


def test_without_a_running_ray_it_says_how_to_start_one(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", type("Ray", (), {"is_initialized": lambda: False}))
    with pytest.raises(RuntimeError, match=r"ray\.init\(\)"):
        count_steps()
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="pip install ray"):
        count_steps()


@pytest.mark.parametrize(
    ("optimizer", "tables"),
    [
        (optax.adamw(optax.linear_schedule(0.1, 0, 9)), "table"),
        (jaxdist.diloco(optax.adam(0.1), sync_every=4, codec=codecs.quantize(4)), None),
    ],
)
def test_one_actor_equals_one_thread(ray, optimizer, tables):
    def loss(params, ids):
        return ((params["table"][ids] - 1) ** 2).mean()

    params = {"table": np.linspace(0, 1, 4000, dtype="f4").reshape(1000, 4)}
    options = {"steps": 9, "workers": 1, "protocol": "parameter_server", "tables": tables}
    got, wanted = (
        jaxdist.fit(loss, params, optimizer, np.arange(1000), engine=engine, **options)
        for engine in ("ray", "threads")
    )
    np.testing.assert_allclose(got.params["table"], wanted.params["table"], atol=1e-6)
    assert (
        got.metrics["bytes_sent"]
        == wanted.metrics["bytes_sent"]
        < got.metrics["pushes"] * 16_000 / 7
    )


def test_a_killed_worker_is_replaced(ray, tmp_path):
    def data(worker_id, start_step):
        for step, batch in enumerate(own_entry(worker_id, start_step), start_step):
            if (worker_id, step) == (1, 5) and not (tmp_path / "fired").exists():
                (tmp_path / "fired").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            yield batch

    result = count_steps(data, policy=jaxdist.StalenessPolicy(max_lead=50))
    assert result.metrics["worker_restarts"] == 1
    assert min(result.metrics["steps_per_worker"]) > 150
    assert_books_balance(result)


def kill_server(ray):
    names = sorted(name for name in ray.util.list_named_actors() if "server" in name)
    ray.kill(ray.get_actor(names[-1]))


def test_a_killed_server_returns_and_applies_no_push_twice(ray, tmp_path):
    kills = [130]

    def callback(record):
        if record.step in kills:
            kills.clear()
            kill_server(ray)

    result = count_steps(callback=callback, checkpoint_dir=tmp_path, checkpoint_every=100)
    assert result.metrics["server_restarts"] == 1
    assert result.metrics["lost_steps"] == pytest.approx(60, abs=15)
    assert_books_balance(result)
    assert_books_balance(count_steps(steps=210, checkpoint_dir=tmp_path), 420)


def test_a_killed_server_without_checkpoints_ends_the_run(ray):
    with pytest.raises(RuntimeError, match="needs checkpoint_dir"):
        count_steps(callback=lambda record: record.step == 5 and kill_server(ray))


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "on worker 1"),
        (lambda: os._exit(1), RuntimeError, "Worker 1 died 3 times"),
    ],
)
def test_a_worker_that_always_fails_ends_the_run(ray, fault, error, message):
    with pytest.raises(error, match=message):
        count_steps(
            lambda worker, start: fault() if worker else own_entry(worker, start), steps=10**8
        )


def test_resources_that_ray_lacks_are_refused(ray):
    with pytest.raises(ValueError, match="1 GPU each"):
        count_steps(worker_resources={"GPU": 1})


ON_RAY = {"workers": 1, "protocol": "parameter_server", "engine": "ray"}


@pytest.mark.parametrize("case", ["every hook", "streaming", "gradient_sharing"])
def test_one_actor_follows_the_equations(ray, case):
    method_cases.assert_fit_follows(case, **ON_RAY)


def test_what_threads_had_not_sent_is_not_lost_on_ray(ray, tmp_path):
    tx, options = jaxdist.local_sgd(SGD, sync_every=4), {**ON_RAY, "checkpoint_dir": tmp_path}
    support.fit_slope(tx, 1.0, steps=6, **{**options, "engine": "threads"})
    for _ in range(2):
        assert support.fit_slope(tx, 1.0, steps=8, **options).params == -8


def test_workers_get_the_settings_and_the_server_stays_on_the_cpu(ray, monkeypatch):
    def data(worker_id, start_step):
        assert jax.config.jax_default_matmul_precision == "highest"
        return own_entry(worker_id, start_step)

    def look(record):
        (server,) = (name for name in ray.util.list_named_actors() if "server" in name)
        asked = ray.get_actor(server).__ray_call__.remote(
            lambda _: ray.get_runtime_context().runtime_env["env_vars"]
        )
        environments.append(ray.get(asked))

    environments = []
    with jax.default_matmul_precision("highest"):
        count_steps(data, steps=1, workers=1, callback=look)
    assert [variables["JAX_PLATFORMS"] for variables in environments] == ["cpu"]


@pytest.mark.parametrize("kind", ["OutOfMemoryError", "ObjectLostError"])
def test_a_lost_answer_restarts_the_server(ray, tmp_path, monkeypatch, kind):
    arguments = ["no memory"] if kind == "OutOfMemoryError" else ["00", None, ""]
    faults, get = [getattr(ray.exceptions, kind)(*arguments)], ray.get

    def fail_once(*args):
        monkeypatch.setattr(ray, "get", get)
        raise faults.pop()

    def callback(record):
        if record.step == 15 and faults:
            monkeypatch.setattr(ray, "get", fail_once)

    result = count_steps(steps=40, callback=callback, checkpoint_dir=tmp_path, checkpoint_every=10)
    assert (faults, result.metrics["server_restarts"]) == ([], 1)
    assert_books_balance(result, 80)
