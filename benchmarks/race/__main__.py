"""Tunes each algorithm once, for the entrants of both libraries, and then races them."""

import json
import os
import sys

import jax
import network
from matplotlib.figure import Figure
from timing import ROOT, data_folder, figure_path, print_table

from race import task, with_jax

TARGET_STEPS, BYTES_A_SECOND = 300, 1e8 / 8
RATES = (1e-3, 2e-3, 4e-3)
OUTERS = [{"outer": outer, "momentum": momentum} for outer, momentum in ((1.0, 0.3), (0.7, 0.6))]
GRIDS = {
    "alone": [{"rate": rate} for rate in RATES],
    "power": [{"rank": rank} for rank in (2, 8)],
    "local": [{"period": period} for period in (20, 40, 80)],
    "diloco": [{"period": period, **outer} for period in (40, 80) for outer in OUTERS],
    "diloco4": [{"period": period, **outer} for period in (10, 20) for outer in OUTERS],
}
ENTRANTS = {
    "One worker": ("jax", "alone"),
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
    figure_path("race-settings.json").write_text(json.dumps(tuned))


def race(text, tuned, wanted):
    path = figure_path("race.json")
    results = json.loads(path.read_text()) if path.exists() else {"100mbit": {}, "unshaped": {}}
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "benchmarks"))),
    }
    for name, (library, method) in ENTRANTS.items():
        for rate in results if wanted("race") or wanted(f"{library}-{method}") else ():
            settings = {
                "library": library,
                "method": method,
                **tuned["common"],
                **tuned.get(method, {}),
            }
            with network.link(None if rate == "unshaped" else rate) as hosts:
                command = [sys.executable, "-m", "race.entrant", text, json.dumps(settings)]
                commands = [[*host, *command, rank] for rank, host in enumerate(hosts)]
                points = json.loads(
                    network.outputs(commands[: 1 if method == "alone" else 2], env=environment)[0]
                )
            print(name, rate, points[-1], flush=True)
            results[rate][name] = points
            path.write_text(json.dumps(results))
    return results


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
                color=f"C{i}",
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
tuned = json.loads(figure_path("race-settings.json").read_text())
report(race(text, tuned, wanted), tuned)
