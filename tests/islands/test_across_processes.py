"""Islands on `jax.distributed`."""

import json
import subprocess
import sys

import island_programs
import network
import numpy as np
import pytest
from island_runs import PERIOD, expected, transformed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("helpers_on_the_path"),
    pytest.mark.skipif(not network.SANDBOXED, reason="needs the namespaces of tests/sandbox"),
]


def commands(program, *arguments, hosts=((), ()), host="127.0.0.1"):
    address, script = f"{host}:{network.free_port()}", island_programs.__file__
    return [
        [*prefix, sys.executable, script, program, address, rank, len(hosts), *arguments]
        for rank, prefix in enumerate(hosts)
    ]


def results(*arguments, **options):
    return [json.loads(line) for line in network.outputs(commands(*arguments, **options))]


def test_two_processes_equal_the_model_and_the_transformation():
    (first, fired), (second, _) = results("overlaps")
    assert fired == ["close", "fetch", "gather", "move", "take", "tell"]
    for overlap, *paths in zip((0, 1, PERIOD), first, second, strict=True):
        np.testing.assert_allclose(paths, expected(overlap), atol=1e-5)
        np.testing.assert_allclose(paths, transformed(overlap)[0], atol=1e-5)


def test_two_islands_of_two_processes_send_each_entry_once():
    with network.link() as (here, there):
        printed = results("sharded", hosts=(here, here, there, there), host=network.ADDRESSES[0])
    for rank, (paths, traffic, refusal) in enumerate(printed):
        for overlap, path in zip((0, 1, PERIOD, 1), paths, strict=True):
            np.testing.assert_allclose(path, expected(overlap)[rank // 2], atol=1e-5)
        print(traffic)
        for (cable, sent, error), (ideal, most) in zip(
            traffic.values(), [(4, 1e-4), (1, 0.05)], strict=True
        ):
            assert cable == pytest.approx(sent, rel=0.1) and sent == pytest.approx(ideal, rel=0.02)
            assert error < most
        assert "belongs to another island" in refusal


def test_killed_with_exchanges_in_flight_a_run_resumes_to_the_same_bits(tmp_path):
    unbroken = results("resumable", tmp_path, "")
    with network.started(commands("resumable", tmp_path, 8), stderr=subprocess.PIPE) as (one, two):
        assert two.wait(300) == -9
        assert any("ConnectionError: The link to island 1" in line for line in one.stderr)
    assert np.load(tmp_path / "0.npz")["fragments.1.lands_in"] == 1
    assert results("resumable", tmp_path, "") == unbroken


@pytest.mark.parametrize(
    ("program", "processes", "step"), [("saved_to_a_file", 2, 180), ("saved_by_orbax", 4, 6)]
)
def test_the_manuals_checkpoints_resume(program, processes, step, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for (_, unbroken), resumed in results(program, hosts=[()] * processes):
        assert resumed == [step, unbroken]


def test_a_peer_that_is_forty_seconds_late_is_waited_for():
    assert results("late") == [1.5, 1.5]


def test_failures_reach_both_callers():
    first, second = results("failures")
    left = "ConnectionError: Island 1 has left"
    wanted = {
        "mismatch": ["float32[2] here but float32[3]", "float32[3] here but float32[2]"],
        "finish": ["finish at step 3 met island 1's sync at step 4", "at step 4 met island 0's"],
        "error": [left, "ZeroDivisionError"],
        "interrupt": [left, "KeyboardInterrupt"],
        "silence": [
            "TimeoutError: This island has waited 1 s, at step 2, for island 1",
            "Island 0 has left",
        ],
        "death": ["ConnectionError: The link to island 1 has broken"],
    }
    for name, messages in wanted.items():
        for raised, message in zip((first, second), messages, strict=False):
            assert message in raised[name][0] and raised[name][1] < 30, name
