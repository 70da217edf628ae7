"""Tunes each algorithm once, for the entrants of both libraries, and then races them."""

import json

import jax
import network
from matplotlib import colormaps
from matplotlib.figure import Figure
from timing import data_folder, figure_path, print_table

from race import launch, task, tuning, with_jax

TARGET_STEPS, BYTES_A_SECOND = 300, 1e8 / 8
ROUNDS, CLOSE = 3, 1.75
RATES = (1e-3, 2e-3, 4e-3)
OUTERS = [{"outer": outer, "momentum": momentum} for outer, momentum in ((1.0, 0.3), (0.7, 0.6))]
GRIDS = {
    "alone": [{"rate": rate} for rate in RATES],
    "power": [{"rank": rank} for rank in (2, 8)],
    "local": [{"period": period} for period in (20, 40, 80)],
    "local4": [{"period": period} for period in (10, 20)],
    "diloco": [{"period": period, **outer} for period in (40, 80) for outer in OUTERS],
    "diloco4": [{"period": period, **outer} for period in (10, 20) for outer in OUTERS],
}
ENTRANTS = {
    "One worker": ("jax", "alone"),
    "jaxdist local_sgd, 4 bits": ("jax", "local4"),
    "jaxdist diloco, 4 bits": ("jax", "diloco4"),
    "torchft DiLoCo": ("torch", "diloco"),
    "jaxdist diloco": ("jax", "diloco"),
    "PyTorch post-local SGD": ("torch", "local"),
    "jaxdist local_sgd": ("jax", "local"),
    "PyTorch DDP, PowerSGD": ("torch", "power"),
    "jaxdist power_sgd": ("jax", "power"),
    "jaxdist gradient_sharing": ("jax", "sharing"),
    "PyTorch DDP, fp16": ("torch", "cast"),
    "jaxdist cast": ("jax", "cast"),
    "PyTorch DDP": ("torch", "pmean"),
    "JAX pmean": ("jax", "pmean"),
}


def tune(text):
    """The target is what tuned synchronous training reaches in `TARGET_STEPS`."""
    ends = {
        rate: with_jax.train(text, {"method": "sync", "rate": rate, "steps": TARGET_STEPS})[-1]
        for rate in RATES
    }
    rate = min(ends, key=lambda rate: ends[rate]["loss"])
    tuned = {"common": {"rate": rate, "target": round(ends[rate]["loss"], 2)}}
    step_seconds = ends[rate]["seconds"] / TARGET_STEPS

    def expected_seconds(settings):
        points = with_jax.train(text, settings)
        steps, wire = (
            task.crossing(points, settings["target"], "step"),
            points[-1]["received"] / points[-1]["step"],
        )
        print(settings, f"{steps:.0f} steps", flush=True)
        return steps * (step_seconds + wire / BYTES_A_SECOND)

    for method, grid in GRIDS.items():
        tuned[method] = min(
            grid, key=lambda own: expected_seconds({"method": method, **tuned["common"], **own})
        )
    tuning.keep(tuned)


def run(text, tuned, name, rate):
    library, method = ENTRANTS[name]
    settings = {"library": library, "method": method, **tuned["common"], **tuned.get(method, {})}
    return launch.run(text, settings, rate)


def race(text, tuned):
    """Everyone runs once on each link. The slow link's front runners then take more turns."""

    def seconds(points):
        return task.crossing(points, tuned["common"]["target"], "seconds")

    runs = {"100mbit": {}, "unshaped": {}}
    for name in ENTRANTS:
        for rate, curves in runs.items():
            curves[name] = [run(text, tuned, name, rate)]
    slow = runs["100mbit"]
    best = min(seconds(first) for (first,) in slow.values())
    close = [name for name, (first,) in slow.items() if seconds(first) < CLOSE * best]
    for name in close * (ROUNDS - 1):
        slow[name].append(run(text, tuned, name, "100mbit"))

    def median(curves):
        middle = sorted(curves, key=seconds)[len(curves) // 2]
        middle[-1]["all_seconds"] = sorted(map(seconds, curves))
        return middle

    results = {rate: {n: median(c) for n, c in curves.items()} for rate, curves in runs.items()}
    figure_path("race.json").write_text(json.dumps(results))


def report(results, tuned):
    target, rows = tuned["common"]["target"], []
    seconds = {
        rate: {n: task.crossing(c, target, "seconds") for n, c in curves.items()}
        for rate, curves in results.items()
    }
    order = sorted(seconds["100mbit"], key=seconds["100mbit"].get)
    for name in order:
        points, own = results["100mbit"][name], tuned.get(ENTRANTS[name][1], {})
        settings = ", ".join(
            f"{key} {value}" for key, value in {"rate": tuned["common"]["rate"], **own}.items()
        )
        times = [f"{seconds[rate][name]:.1f}" for rate in results]
        if len(turns := points[-1]["all_seconds"]) > 1:
            times[0] += f" ({turns[0]:.1f}–{turns[-1]:.1f})"
        rows.append(
            [
                name,
                *times,
                f"{task.crossing(points, target, 'step'):.0f}",
                f"{points[-1]['compiling']:.0f}",
                settings,
            ]
        )
    print_table(
        "race",
        [f"Seconds to loss {target}", "100 Mbit/s", "Unshaped", "Steps", "Compiling", "Settings"],
        rows,
    )

    figure = Figure(figsize=(11, 4.2), layout="constrained")
    for axes, (rate, curves) in zip(
        figure.subplots(1, 2, sharey=True), results.items(), strict=True
    ):
        for i, name in enumerate(order):
            times, losses = ([point[key] for point in curves[name]] for key in ("seconds", "loss"))
            axes.plot(
                times,
                losses,
                "--" if ENTRANTS[name][0] == "torch" else "-",
                color=colormaps["tab20"](2 * i % 20 + i // 10),
                label=name,
            )
        axes.axhline(target, color="grey", linewidth=0.5)
        axes.set(
            xscale="log",
            xlabel="seconds",
            title=rate.replace("mbit", " Mbit/s"),
            ylim=(target - 0.03, target + 0.5),
        )
    figure.axes[0].set_ylabel("held-out loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(figure_path("race.png"), dpi=90)


data, wanted = data_folder()
network.require_sandbox()
jax.config.update("jax_num_cpu_devices", 2)
text = data / "tinyshakespeare/input.txt"
if wanted("tune"):
    tune(text)
tuned = tuning.read()
if wanted("race"):
    race(text, tuned)
if wanted("race") or wanted("report"):
    report(json.loads(figure_path("race.json").read_text()), tuned)
