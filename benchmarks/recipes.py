"""Loss against bytes on the demo's task, and the same recipes on a transformer."""

import functools
import sys

import jax
import numpy as np
import optax
from matplotlib.figure import Figure
from timing import ROOT, data_folder, figure_path, print_table

import jaxdist
from jaxdist import codecs
from jaxdist.demo import methods, run, text

sys.path.append(str(ROOT / "examples"))
import gpt2

STEPS, WORKERS, SEEDS = 2000, 4, range(3)
WIDTH, CONTEXT, LAYERS, LONG_STEPS = 48, 32, 2, 8000
# Beside the recipes: other points of the frontier, with their inner rates.
OTHERS = {
    "signs(2), period 10": (methods.Recipe(10, 0.6, codecs.signs(2), b1=0.5), 8e-3),
    "signs(2), period 50": (methods.Recipe(50, 0.6, codecs.signs(2), b1=0.5), 8e-3),
    "signs(1), period 80": (methods.Recipe(80, 0.6, codecs.signs(1), b1=0.5), 8e-3),
    "tile_top_k(1/32), period 16": (methods.Recipe(16, 0.5, codecs.tile_top_k(1 / 32)), 12e-3),
    "The same, decay 0.9": (methods.Recipe(16, 0.5, codecs.tile_top_k(1 / 32, decay=0.9)), 12e-3),
}


def frontier():
    corpus = text.Corpus.of(text.read_text(None))

    def train(tx, seeds=SEEDS):
        runs = [run.train(corpus, tx, steps=STEPS, workers=WORKERS, seed=seed) for seed in seeds]
        loss, figures = np.mean([each.final.loss for each in runs]), runs[0].metrics
        return loss, figures["bytes_sent"], figures["bytes_received"]

    tries = [methods.adam(STEPS, rate, b1) for rate in (8e-3, 16e-3, 32e-3) for b1 in (0.9, 0.5)]
    points = {"synchronous": train(min(tries, key=lambda tx: train(tx, [0])))}
    for name in methods.RECIPES:
        points[name] = train(methods.recommended(name, STEPS))
    for name, (recipe, rate) in OTHERS.items():
        points[name] = train(recipe.around(methods.adam(STEPS, rate, recipe.b1)))

    (base, sent, received), rows = points["synchronous"], []
    axes = Figure(figsize=(7, 4.2), layout="constrained").subplots()
    for name, (loss, *traffic) in points.items():
        savings = sent / traffic[0], received / traffic[1]
        rows.append(
            [name, f"{loss:.3f}", f"{loss / base - 1:+.1%}", *(f"{x:,.0f}×" for x in savings)]
        )
        if name != "synchronous":
            megabytes, excess = np.divide(traffic, 1e6), [100 * (loss / base - 1)] * 2
            (line,) = axes.plot(megabytes, excess, "o-", markevery=[0], label=name)
            axes.plot(megabytes[1:], excess[1:], "o", color=line.get_color(), mfc="white")
    header = ["Recipe", "Held-out loss", "Against synchronous", "Fewer sent", "Fewer received"]
    print_table("frontier", header, rows)
    axes.set(xscale="log", xlabel="MB a worker: sent (filled) and received (open)")
    axes.set(ylabel="% over synchronous loss", ylim=(0, None))
    axes.legend(frameon=False, fontsize="small")
    axes.figure.savefig(figure_path("frontier.png"), dpi=90)


def small_gpt(symbols):
    rng, params = np.random.default_rng(0), {}
    widths = {
        "attn.c_attn": (1, 3),
        "attn.c_proj": (1, 1),
        "mlp.c_fc": (1, 4),
        "mlp.c_proj": (4, 1),
    }
    for name, rows in {"wte": symbols, "wpe": CONTEXT}.items():
        params[f"{name}.weight"] = rng.normal(0, 0.1, (rows, WIDTH))
    for name in ["ln_f", *(f"h.{i}.{part}" for i in range(LAYERS) for part in gpt2.LAYER)]:
        shape = [WIDTH * n for n in widths.get(name.split(".", 2)[-1], [1])]
        weight = rng.normal(0, 0.5 / shape[0] ** 0.5, shape) if shape[1:] else np.ones(shape)
        params |= {f"{name}.weight": weight, f"{name}.bias": np.zeros(shape[-1])}
    return optax.tree.cast(params, "f4")


def adamw(rate, b1=0.9):
    return optax.adamw(methods.schedule(LONG_STEPS, rate), b1=b1, weight_decay=0.01)


def muon(rate, b1=0.9):
    def matrices(params):
        hidden = optax.contrib.MuonDimensionNumbers()
        return {k: hidden if ".c_" in k and "weight" in k else None for k in params}

    schedule = methods.schedule(LONG_STEPS, rate)
    return optax.contrib.muon(schedule, beta=b1, adam_b1=b1, muon_weight_dimension_numbers=matrices)


def transformer(path):
    symbols, ids = np.unique(np.frombuffer(path.read_bytes(), "u1"), return_inverse=True)
    windows, cut = (
        np.lib.stride_tricks.sliding_window_view(ids.astype("i4"), CONTEXT + 1),
        len(ids) * 9 // 10,
    )
    config = {"n_layer": LAYERS, "n_head": 2, "layer_norm_epsilon": 1e-5}
    loss, params = functools.partial(gpt2.loss, config), small_gpt(len(symbols))
    held_out = jax.jit(lambda params: loss(params, windows[cut :: 2 * CONTEXT]))

    def train(tx, workers):
        options = {"steps": LONG_STEPS, "workers": workers, "per_worker_batch_size": 2}
        result = jaxdist.fit(loss, params, tx, windows[: cut - CONTEXT], **options)
        point = float(held_out(result.params)), result.metrics["bytes_sent"]
        print(workers, point, flush=True)
        return point

    columns = {}
    for title, inner in {"AdamW": adamw, "Muon": muon}.items():
        alone = {rate: train(inner(rate), 1) for rate in (2e-3, 4e-3, 8e-3, 16e-3)}
        rate = min(alone, key=alone.get)
        for workers in (2, 8):
            column = {"synchronous": min(train(inner(rate * x), workers) for x in (1, 2))}
            column["one worker"] = alone[rate]
            for name, recipe in methods.RECIPES.items():
                column[name] = train(recipe.around(inner(rate, recipe.b1)), workers)
            columns[f"{title} at {rate}, {workers} workers"] = column

    def cell(column, name):
        (base, most), (loss, sent) = column["synchronous"], column[name]
        saving = f", {most / sent:,.0f}×" if name in methods.RECIPES else ""
        return f"{loss:.3f}" if name == "synchronous" else f"{loss / base - 1:+.1%}{saving}"

    rows = [[name, *(cell(each, name) for each in columns.values())] for name in column]
    print_table("transformer", ["Loss, and fewer bytes sent", *columns], rows)


def main():
    data, wanted = data_folder()
    jax.config.update("jax_num_cpu_devices", 2)
    if wanted("frontier"):
        frontier()
    if wanted("transformer"):
        transformer(data / "tinyshakespeare/input.txt")


if __name__ == "__main__":
    main()
