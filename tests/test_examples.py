"""The examples and the demo, run as a user runs them."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

EXAMPLES = pathlib.Path(__file__).parents[1] / "examples"


def python(*args, check=True):
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    done = subprocess.run(
        [sys.executable, *map(str, args)], capture_output=True, text=True, env=environment
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def figure(name, output):
    return float(re.findall(rf"{name} ([\d.]+)", output)[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["flax_linen", "flax_nnx", "haiku_pmap", "equinox_fit", "shard_map"]
)
def test_digits_are_learned(name):
    assert figure("accuracy", python(EXAMPLES / f"{name}.py").stdout) > 0.87


def test_import_is_light_and_starts_nothing():
    code = """
import sys, jax
before = dict(jax.config.values)
import jaxdist
assert dict(jax.config.values) == before
assert not {"ray", "orbax", "matplotlib", "flax"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
print(jax.device_count())
"""
    assert python("-c", code).stdout == "3\n"
