"""Sparse logistic regression on a libsvm file with two classes, by lock-free Hogwild."""

import argparse
import sys

import jax
import numpy as np
import optax
from sklearn.datasets import load_svmlight_files

import jaxdist

BATCH = 32


def read(train, test=None):
    """(features, ±1 labels) to train and to test on. Without `test`, a tenth is held out."""
    x, y, *rest = load_svmlight_files([train, test] if test else [train])
    classes = np.unique(y)
    if len(classes) != 2 or len(y) < 10 * BATCH:
        raise ValueError(
            f"it has {len(classes)} classes and {len(y)} rows, but needs 2 and {10 * BATCH}"
        )
    if not rest:
        held, kept = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) // 10])
        x, y, rest = x[kept], y[kept], (x[held], y[held])
    return [(x, np.where(y == classes[1], 1, -1)) for x, y in ((x, y), rest)]


def in_batches(x, y):
    """Batches whose non-zeros lie end to end, which wastes far less than padding every row."""
    count = len(y) // BATCH
    # Dealing rows out by length makes the batches about equally long.
    order = np.random.default_rng(0).permutation(len(y))[: count * BATCH]
    order = order[np.argsort(np.diff(x.indptr)[order], kind="stable")].reshape(BATCH, count)
    order[1::2] = order[1::2, ::-1]
    entries = x[order.T.ravel()].tocoo()
    batch = entries.row // BATCH
    slot = np.arange(entries.nnz) - np.searchsorted(batch, batch)

    def laid_out(values, dtype):
        table = np.zeros((count, slot.max() + 1), dtype)
        table[batch, slot] = values
        return table

    return {
        "feature": laid_out(entries.col, "uint32"),
        "value": laid_out(entries.data, "float32"),
        "row": laid_out(entries.row % BATCH, "uint8"),
        "label": y[order.T].astype("float32"),
    }


def loss_fn(params, batches):
    batch = jax.tree.map(lambda leaf: leaf[0], batches)
    terms = params["weights"][batch["feature"]] * batch["value"]
    scores = jax.ops.segment_sum(terms, batch["row"], BATCH) + params["bias"]
    return jax.nn.softplus(-batch["label"] * scores).mean()


def initial(x):
    return {"bias": np.float32(0), "weights": np.zeros(x.shape[1], "float32")}


def train(x, y, threads, epochs=20, **hogwild_options):
    batches = in_batches(x, y)
    steps = max(1, epochs * len(batches["label"]) // threads)
    tx = jaxdist.hogwild(optax.sgd(optax.linear_schedule(2.0, 0.0, steps)), **hogwild_options)
    options = {"steps": steps, "workers": threads, "per_worker_batch_size": 1, "tables": "weights"}
    return jaxdist.fit(loss_fn, initial(x), tx, batches, protocol="asynchronous", **options)


def accuracy(params, x, y):
    return np.mean(np.sign(x @ np.asarray(params["weights"]) + float(params["bias"])) == y)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", help="a libsvm file, which may be gzipped")
    parser.add_argument("test", nargs="?")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    try:
        training, testing = read(options.train, options.test)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot use {options.train} as a libsvm file: {error}")
    result = train(*training, options.threads, options.epochs)
    print(f"{result.metrics['path']} path, accuracy {accuracy(result.params, *testing):.4f}")
