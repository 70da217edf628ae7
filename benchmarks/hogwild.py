"""Lock-free Hogwild at batch 32, against PyTorch, scikit-learn, a plain JAX scan and plain C."""

import ctypes
import functools
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
from timing import ROOT, data_folder, interleaved, print_table, repeated

import jaxdist
from jaxdist.host import Hogwild, SharedParams

sys.path.append(str(ROOT / "examples"))
import linear_classifier
import matrix_factorisation
import word_vectors

BATCH, PASSES, TORCH_STEPS = 32, 4, 400
SGD, POOL = optax.sgd(0.1), ThreadPoolExecutor(2)
VARIANTS = {
    "jaxdist, 1 thread": (1, {}),
    "jaxdist, 2 threads": (2, {}),
    "jaxdist, 2 threads, atomic": (2, {"atomic": True}),
    "jaxdist, 1 replica": (1, {"path": "replicas"}),
    "jaxdist, 2 replicas": (2, {"path": "replicas"}),
}


def together(calls):
    """Each call on a thread of its own, `PASSES` times."""
    return lambda: list(POOL.map(lambda call: [call() for _ in range(PASSES)] and None, calls))


def ours(loss_fn, params, batches, tables, threads, options):
    shared, steps = SharedParams(params), len(jax.tree.leaves(batches)[0])
    workers = [Hogwild(shared, SGD, worker_id=i, **options) for i in range(threads)]
    parts = [
        jax.device_put(jax.tree.map(lambda x, i=i: x[i : steps // 2 * 2 : threads], batches))
        for i in range(threads)
    ]
    return together(
        [
            functools.partial(w.run, loss_fn, part, tables=tables)
            for w, part in zip(workers, parts, strict=True)
        ]
    )


def plain_scan(loss_fn, params, batches, tables):
    """One thread, with row gradients and the tables as the carry."""
    grad = jaxdist.sparse_value_and_grad(loss_fn, tables=tables)

    def step(params, batch):
        return optax.apply_updates(
            params, jaxdist.lazy(SGD).update(grad(params, batch)[1], SGD.init(params))[0]
        ), None

    epoch = jax.jit(
        lambda params, batches: jax.lax.scan(step, params, batches)[0], donate_argnums=0
    )
    return repeated(epoch, jax.tree.map(jax.numpy.array, params), PASSES, jax.device_put(batches))


def in_c(function, samples, arrays, threads):
    """`arrays` holds (array, whether each thread takes its own stretch of it)."""

    def call(start):
        pointers = (ctypes.c_void_p((x[start:] if split else x).ctypes.data) for x, split in arrays)
        function(ctypes.c_float(0.1 / BATCH), ctypes.c_long(samples // threads), *pointers)

    return together([functools.partial(call, i * (samples // threads)) for i in range(threads)])


def speeds(task, module, params, batches, tables, c_call, extra=()):
    import torch_hogwild

    samples = len(jax.tree.leaves(batches)[0]) * BATCH
    entrants = {
        name: ours(module.loss_fn, params, batches, tables, *variant)
        for name, variant in VARIANTS.items()
    }
    start = time.perf_counter()
    entrants["jaxdist, 1 thread"]()
    first_call = time.perf_counter() - start
    entrants["JAX scan, 1 thread"] = plain_scan(module.loss_fn, params, batches, tables)
    entrants |= {
        f"C, {n} thread{'s' * (n - 1)}": c_call(samples, threads=n) for n in (1, 2)
    } | dict(extra)
    columns = [
        x[:TORCH_STEPS, 0] if task == "linear" else x[:TORCH_STEPS]
        for x in jax.tree.leaves(batches)
    ]
    with torch_hogwild.processes(task, params, columns, 2) as call:
        seconds = interleaved({**entrants, "PyTorch, 2 processes": call}, rounds=7)
    counts = dict.fromkeys(entrants, PASSES * samples) | {
        "PyTorch, 2 processes": 2 * TORCH_STEPS * BATCH
    }
    figures = {name: f"{counts[name] / seconds[name] / 1e6:.2f}" for name in seconds}
    return {**figures, "Seconds to compile": f"{first_call - seconds['jaxdist, 1 thread']:.2f}"}


def compiled_loops():
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffast-math", "-fPIC", "-c"]
        subprocess.run(
            ["cc", *flags, ROOT / "benchmarks/plain_loops.c", "-o", f"{folder}/loops.o"], check=True
        )
        # Linked without -ffast-math, which would change how the whole process treats denormals.
        subprocess.run(
            ["cc", "-shared", f"{folder}/loops.o", "-lm", "-o", f"{folder}/loops.so"], check=True
        )
        return ctypes.CDLL(f"{folder}/loops.so")


def batched(tree):
    return jax.tree.map(
        lambda x: x[: len(x) // BATCH * BATCH].reshape(-1, BATCH, *x.shape[1:]), tree
    )


def speed_table(x, y, sizes, ratings, vocabulary, rows):
    from sklearn.linear_model import SGDClassifier

    warnings.simplefilter("ignore")
    loops, x32 = compiled_loops(), x.astype("f4")
    x32.indices, x32.indptr = x32.indices.astype("i4"), x32.indptr.astype("i4")

    def scikit(loss):
        model = SGDClassifier(loss, alpha=1e-5, max_iter=PASSES, tol=None, shuffle=False)
        return lambda: model.fit(x32, y) and None

    weights, labels = np.zeros(x.shape[1], "f4"), y.astype("f4")

    def stretch(function, *arrays):
        return functools.partial(in_c, function, arrays=arrays)

    factors, vectors = matrix_factorisation.initial(sizes), word_vectors.initial(vocabulary)
    linear = stretch(
        loops.linear,
        (x32.indptr, True),
        (x32.indices, False),
        (x32.data, False),
        (labels, True),
        (weights, False),
    )
    columns = {
        "Linear": speeds(
            "linear",
            linear_classifier,
            linear_classifier.initial(x),
            jax.tree.map(lambda leaf: leaf[:, None], linear_classifier.in_batches(x, y)),
            "weights",
            linear,
            {"scikit-learn, hinge": scikit("hinge"), "scikit-learn, logistic": scikit("log_loss")},
        ),
        "Ratings": speeds(
            "ratings",
            matrix_factorisation,
            factors,
            batched(ratings),
            "*",
            stretch(
                loops.ratings,
                *((c, True) for c in ratings),
                *((t.copy(), False) for t in factors.values()),
            ),
        ),
        "Word vectors": speeds(
            "words",
            word_vectors,
            vectors,
            batched(rows[:100_000]),
            "*",
            stretch(loops.words, (rows, True), *((t.copy(), False) for t in vectors.values())),
        ),
    }
    table = [
        [name, *(column.get(name, "") for column in columns.values())] for name in columns["Linear"]
    ]
    print_table("hogwild", ["Million samples a second", *columns], table)


def quality_table(tasks):
    variants = {name: variant for name, variant in VARIANTS.items() if "1 replica" not in name}
    variants["jaxdist, 8 replicas"] = 8, {"path": "replicas"}

    def cell(train, score, threads, options):
        results = [train(threads, **options) for _ in range(3)]
        steps = np.array([result.metrics["steps_per_worker"] for result in results])
        busiest = np.median(steps.max(1) / steps.sum(1))
        return f"{np.median([score(result.params) for result in results]):#.4g} ({busiest:.0%})"

    table = [
        [name, *(cell(*task, *variant) for task in tasks.values())]
        for name, variant in variants.items()
    ]
    print_table("hogwild-quality", ["Held out", *tasks], table)


def main():
    data, wanted = data_folder()
    gloss = [str(data / f"wordnet_gloss/{part}.libsvm.gz") for part in ("train", "test")]
    (x, y), labelled = linear_classifier.read(*gloss)
    sizes, ratings, rated = matrix_factorisation.read(data / "movietweetings/ratings.dat")
    vocabulary, rows, held_out = word_vectors.read(data / "tinyshakespeare/input.txt")
    if wanted("speed"):
        speed_table(x, y, sizes, ratings, vocabulary, rows)
    if wanted("quality"):
        tasks = {
            "Linear: accuracy, %": (
                functools.partial(linear_classifier.train, x, y),
                lambda params: 100 * linear_classifier.accuracy(params, *labelled),
            ),
            "Ratings: RMSE": (
                functools.partial(matrix_factorisation.train, sizes, ratings),
                lambda params: matrix_factorisation.rmse(params, rated),
            ),
            "Word vectors: loss": (
                functools.partial(word_vectors.train, vocabulary, rows),
                lambda params: word_vectors.loss_fn(params, held_out),
            ),
        }
        quality_table(tasks)


if __name__ == "__main__":
    main()
