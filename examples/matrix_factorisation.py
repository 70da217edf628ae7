"""Predicting ratings from user and item vectors, by lock-free Hogwild."""

import argparse
import csv
import math
import pathlib
import sys

import jax.numpy as jnp
import numpy as np
import optax

import jaxdist
from jaxdist.demo.text import read_text

WIDTH, BATCH, PENALTY = 16, 32, 0.1


def read(path):
    """Table sizes, and (user, item, centred rating) arrays to train and to test on."""
    lines = read_text(path).decode("latin-1").replace("::", "\t").splitlines()
    lines = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip(",; \t")]
    delimiter = next((mark for mark in "\t;," if mark in lines[-1][1]), " ")
    records = []
    for number, line in lines:
        fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        try:
            user, item, rating = (field.strip() for field in fields[:3])
            if not math.isfinite(rating := float(rating.replace(",", "."))):
                raise ValueError
            records.append((user, item, rating))
        except ValueError:
            if records or number > lines[0][0] + 1:  # a header may come first
                raise ValueError(
                    f"Line {number} is not user, item, rating: {line[:60]!r}"
                ) from None
    if len(records) < 10 * BATCH:
        raise ValueError(f"{path} has {len(records)} ratings, but {10 * BATCH} are needed.")
    users, items, ratings = zip(*records, strict=True)
    ids = [np.unique(names, return_inverse=True)[1].astype("uint32") for names in (users, items)]
    held, kept = np.split(np.random.default_rng(0).permutation(len(ratings)), [len(ratings) // 10])
    columns = (*ids, np.float32(ratings) - np.float32(ratings)[kept].mean())
    return [int(i.max()) + 1 for i in ids], *([c[rows] for c in columns] for rows in (kept, held))


def predict(users, items):
    """Column 0 of each vector is its bias."""
    return jnp.where(np.arange(WIDTH)[None] == 0, users + items, users * items).sum(1)


def loss_fn(params, batch):
    users, items = params["users"][batch[0]], params["items"][batch[1]]
    size = (users**2 + items**2).sum(1)
    return ((predict(users, items) - batch[2]) ** 2 + PENALTY * size).mean() / 2


def initial(sizes):
    rng = np.random.default_rng(0)
    users, items = (rng.normal(0, 0.02, (size, WIDTH)).astype("float32") for size in sizes)
    return {"items": items, "users": users}


def train(sizes, ratings, threads, epochs=20, **hogwild_options):
    steps = max(1, epochs * len(ratings[0]) // (BATCH * threads))
    tx = jaxdist.hogwild(optax.sgd(optax.linear_schedule(0.6, 0.0, steps)), **hogwild_options)
    options = {"steps": steps, "workers": threads, "per_worker_batch_size": BATCH, "tables": "*"}
    return jaxdist.fit(loss_fn, initial(sizes), tx, ratings, protocol="asynchronous", **options)


def rmse(params, ratings):
    predicted = predict(params["users"][ratings[0]], params["items"][ratings[1]])
    return float(jnp.sqrt(jnp.mean((predicted - ratings[2]) ** 2)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "ratings", type=pathlib.Path, help="user, item and rating, split by :: , ; or tabs"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    try:
        sizes, training, testing = read(options.ratings)
    except ValueError as error:
        sys.exit(f"error: {error}")
    result = train(sizes, training, options.threads, options.epochs)
    print(f"guessing the mean {np.sqrt(np.mean(testing[2] ** 2)):.4f}")
    print(f"held-out RMSE {rmse(result.params, testing):.4f}")
