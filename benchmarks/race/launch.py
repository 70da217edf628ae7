"""Starting one entrant's processes across a link."""

import json
import os
import sys

import network
from timing import ROOT


def run(text, settings, rate):
    """Returns process 0's curve."""
    path = os.pathsep.join(map(str, (ROOT, ROOT / "benchmarks")))
    command = [sys.executable, "-m", "race.entrant", text, json.dumps(settings)]
    with network.link(None if rate == "unshaped" else rate) as hosts:
        commands = [[*host, *command, rank] for rank, host in enumerate(hosts)]
        printed = network.outputs(
            commands[: 1 if settings["method"] == "alone" else 2],
            env={**os.environ, "PYTHONPATH": path, "RUST_LOG": "error"},
        )
    points = json.loads(printed[0])
    print(rate, settings, points[-1], flush=True)
    return points
