"""Islands and torchft, whose exchanges run beside the steps, against one worker.

The target and the learning rates are those that `python -m race DATA tune` found.
"""

import json
import statistics

import network
from matplotlib.figure import Figure
from timing import data_folder, figure_path, print_table

from race import launch, task, tuning

ROUNDS = 5
KINDS = {
    "jaxdist Island": {"library": "jax", "method": "island"},
    "torchft DiLoCo": {"library": "torch", "method": "diloco"},
}
FIELDS = ("period", "fragments", "overlap", "outer", "momentum", "bits")
# As many tries for each. torchft quantizes only on a GPU, so it needs longer periods here.
GRIDS = {
    ("jaxdist Island", "100mbit"): [
        *[(10, 1, 2, 1, 0, 2), (10, 2, 1, 1, 0, 2), (10, 1, 1, 1, 0, 1)],
        *[(20, 2, 2, 1, 0, 2), (20, 4, 1, 1, 0, 2), (20, 4, 1, 0.8, 0.3, 2)],
    ],
    ("jaxdist Island", "10mbit"): [
        *[(20, 4, 3, 1, 0, 1), (24, 8, 2, 1, 0, 1), (40, 4, 3, 1, 0, 1), (40, 8, 3, 1, 0, 2)],
    ],
    ("torchft DiLoCo", "100mbit"): [
        *[(20, 4, 2, 1, 0), (20, 4, 4, 1, 0), (40, 1, 10, 1, 0)],
        *[(40, 4, 3, 1, 0), (40, 4, 3, 0.8, 0.3), (80, 4, 3, 0.7, 0.6)],
    ],
    ("torchft DiLoCo", "10mbit"): [
        *[(120, 4, 20, 1, 0), (160, 8, 12, 1, 0), (240, 12, 8, 1, 0), (240, 4, 20, 1, 0)],
    ],
}


def seconds(points):
    return task.crossing(points, common["target"], "seconds")


def run(name, link, values):
    settings = {**KINDS[name], **common, **dict(zip(FIELDS, values, strict=False))}
    return launch.run(text, settings, link)


def tune():
    best = [min(grid, key=lambda x: seconds(run(*entry, x))) for entry, grid in GRIDS.items()]
    tuning.keep({"overlapped": best})


def race():
    alone = {"library": "jax", "method": "alone", **common, **tuned["alone"]}
    rounds = [
        [
            launch.run(text, alone, "unshaped"),
            *(run(*entry, values) for entry, values in zip(GRIDS, chosen, strict=True)),
        ]
        for _ in range(ROUNDS)
    ]
    figure_path("overlapped.json").write_text(json.dumps(rounds))


def report(rounds):
    figure, rows = Figure(figsize=(7, 4), layout="constrained"), []
    axes, alone = figure.subplots(), statistics.median(seconds(runs[0]) for runs in rounds)
    entries = zip(
        [("One worker", ""), *GRIDS], [(), *chosen], zip(*rounds, strict=True), strict=True
    )
    for (name, link), values, curves in entries:
        curves, link = sorted(curves, key=seconds), link.replace("mbit", " Mbit/s")
        first, middle, last = curves[0], curves[len(curves) // 2], curves[-1]
        shares = [curve[-1]["utilisation"] for curve in curves if "utilisation" in curve[-1]]
        rows.append(
            [
                name,
                link,
                f"{seconds(middle):.1f} ({seconds(first):.1f}–{seconds(last):.1f})",
                f"{alone / seconds(middle):.2f}×",
                f"{task.crossing(middle, common['target'], 'step'):.0f}",
                f"{statistics.median(shares):.0%}" if shares else "",
                f"{middle[-1]['compiling']:.0f}",
                ", ".join(f"{key} {value}" for key, value in zip(FIELDS, values, strict=False)),
            ]
        )
        times, losses = ([point[key] for point in middle] for key in ("seconds", "loss"))
        axes.plot(times, losses, "--" if "torch" in name else "-", label=f"{name} {link}")
    header = ["Link", "Seconds", "Against one", "Steps", "Utilisation", "Compiling", "Settings"]
    print_table("overlapped", [f"To loss {common['target']}", *header], rows)
    axes.axhline(common["target"], color="grey", linewidth=0.5)
    limits = {"xlim": (0, None), "ylim": (common["target"] - 0.03, common["target"] + 0.4)}
    axes.set(xlabel="seconds", ylabel="held-out loss", **limits)
    axes.legend(frameon=False)
    figure.savefig(figure_path("overlapped.png"), dpi=90)


data, wanted = data_folder()
network.require_sandbox()
text = data / "tinyshakespeare/input.txt"
tuned = tuning.read()
common = tuned["common"]
if wanted("tune"):
    tune()
chosen = tuning.read()["overlapped"]
if wanted("race"):
    race()
if wanted("race") or wanted("report"):
    report(json.loads(figure_path("overlapped.json").read_text()))
