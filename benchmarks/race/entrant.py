"""One process of one entrant, on a core of its own: `entrant.py TEXT SETTINGS RANK`."""

import json
import os
import sys

import network

text, settings, rank = sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])
os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[rank]])
if settings["library"] == "torch":
    from race import with_torch

    points = with_torch.train(text, settings, rank)
else:
    if settings["method"] != "alone":
        network.join_jax(f"{network.ADDRESSES[0]}:29500", rank)
    from race import with_jax

    train = with_jax.train_as_island if settings["method"] == "island" else with_jax.train
    points = train(text, settings)
print(json.dumps(points), flush=True)
if settings["library"] == "torch":
    os._exit(0)  # torchft's servers would keep the process alive
