"""Lockstep across real processes, and through kill -9 and a full disk."""

import json
import pathlib
import random
import signal
import subprocess
import sys
import time

import network
import numpy as np
import process_programs
import pytest

from jaxdist import checkpoint
from jaxdist.checkpoint.series import OF_SAVE, Series

ROOT = pathlib.Path(__file__).parents[2]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("helpers_on_the_path"),
    pytest.mark.skipif(not network.SANDBOXED, reason="needs the namespaces of tests/sandbox"),
]


def pair(program, *arguments, hosts=((), ()), host="127.0.0.1"):
    address, script = f"{host}:{network.free_port()}", process_programs.__file__
    return [
        [*prefix, sys.executable, script, program, address, rank, *arguments]
        for rank, prefix in enumerate(hosts)
    ]


def results(commands):
    return [json.loads(line) for line in network.outputs(commands)]


def test_two_processes_equal_one_with_two_workers():
    wanted = process_programs.every_method()
    for got in results(pair("every_method")):
        for name in wanted:
            np.testing.assert_allclose(got[name], wanted[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_process_ends_both_at_one_step(number, tmp_path):
    first, second = results(pair("signalled", tmp_path, int(number)))
    n = first[0]
    assert first == second == [n, [n, n], [n + 2, n + 2], [n + 2, n + 2]]


def test_the_cable_carries_what_metrics_reports():
    with network.link() as hosts:
        ratios, _ = results(pair("traffic", hosts=hosts, host=network.ADDRESSES[0]))
    print(ratios)
    assert ratios == pytest.approx(dict.fromkeys(process_programs.CODECS, 1), rel=0.1)


def test_twenty_kills_change_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    unbroken, _ = results(pair("long_run", ""))
    folder, rng, during_a_save = tmp_path / "run", random.Random(0), 0
    for kill in range(20):
        with network.started(pair("long_run", folder), stderr=subprocess.DEVNULL) as processes:
            steps = (line for line in processes[0].stdout if line.startswith("step"))
            for _ in range(rng.randint(1, 5)):
                next(steps)
            time.sleep(rng.uniform(0, 0.1))  # the random moment
            # Chance alone seldom hits a save, so every third kill waits for one to be under way.
            while kill % 3 == 0 and processes[0].poll() is None and not any(folder.glob("*tmp*")):
                time.sleep(0.001)
            victim = rng.choice(processes)
            assert victim.poll() is None
            victim.kill()
        during_a_save += any(folder.glob("*tmp*"))
    assert during_a_save >= 3
    assert results(pair("long_run", folder)) == [unbroken] * 2


def test_processes_resume_with_more_workers(tmp_path):
    first = process_programs.stored_runs.fit("diloco", steps=84, checkpoint_dir=tmp_path)
    got, other = results(pair("long_run", tmp_path, 4))
    assert got == other and len(got) == 32 + 84 * 2 + 6 * 4
    assert got[32 : 32 + 84 * 2] == first.losses.tolist()


def test_a_model_sharded_over_processes_is_summed_saved_and_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    assert results(pair("sharded", tmp_path)) == [[[4, 1], 24], [[2, 2], 24]]
    Series(tmp_path, OF_SAVE).open(
        1
    ).verify()  # in one process and on the host, the checksums are the same


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1500k", "none", tmp_path], check=True)
    try:
        first, second = np.random.default_rng(0).random((2, 125_000))
        checkpoint.save(tmp_path, first)
        with pytest.raises(OSError, match=r"earlier ones are untouched.*disk has room"):
            checkpoint.save(tmp_path, second)
        np.testing.assert_array_equal(checkpoint.restore(tmp_path, second), first)
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_the_example_runs_as_two_processes():
    script, address = ROOT / "examples/multi_process.py", f"127.0.0.1:{network.free_port()}"
    commands = [
        [sys.executable, script, "--coordinator", address, "--processes", 2, "--id", i]
        for i in range(2)
    ]
    assert float(network.outputs(commands)[0].split()[-1]) > 0.87
