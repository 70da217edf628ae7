"""What `fit` costs over a hand-written loop, on a short step and on a longer one."""

import statistics
import time

import jax
import numpy as np
import optax
from timing import print_table

import jaxdist

# The width of a three-layer network, the batch size, and the batches that are timed.
SIZES = {"Short": (64, 32, 8000), "Long": (768, 128, 240)}
ROUNDS, TX = 7, optax.adam(1e-3)


def loss(params, x):
    y = x
    for weight, bias in params:
        y = jax.nn.tanh(y @ weight + bias)
    return ((y - x) ** 2).mean()


@jax.jit(donate_argnums=(0, 1))
def step(params, state, x):
    value, grads = jax.value_and_grad(loss)(params, x)
    updates, state = TX.update(grads, state, params)
    return optax.apply_updates(params, updates), state, value


def by_hand(params, data, size, batches):
    """It never waits for a loss."""
    params, order = jax.tree.map(jax.numpy.array, params), np.random.permutation(len(data))
    state, losses = TX.init(params), []
    for rows in np.resize(order, (batches, size)):
        params, state, value = step(params, state, data[rows])
        losses.append(value)
    jax.block_until_ready(params)


def fitting(workers=1, stream=False, **options):
    def run(params, data, size, batches):
        rows = np.resize(np.random.permutation(len(data)), (batches, size))
        given = {"data": data, "per_worker_batch_size": size}
        given = {"data": (data[r] for r in rows)} if stream else given
        jaxdist.fit(loss, params, TX, steps=batches // workers, workers=workers, **given, **options)

    return run


ENTRANTS = {
    "By hand": by_hand,
    "fit": fitting(),
    "fit, from an iterator": fitting(stream=True),
    "fit, with a callback": fitting(callback=lambda record: None),
    "fit, four threads on a server": fitting(4, protocol="parameter_server"),
}


def seconds(entrant, *arguments):
    start = time.perf_counter()
    entrant(*arguments)
    return time.perf_counter() - start


def main():
    rng, columns = np.random.default_rng(0), []
    for width, size, batches in SIZES.values():
        weights = rng.normal(0, width**-0.5, (3, width, width)).astype("f4")
        task = [(w, np.zeros(width, "f4")) for w in weights], rng.random((4096, width), "f4"), size
        times = {name: [] for name in ENTRANTS}
        for _ in range(ROUNDS):
            for name, entrant in ENTRANTS.items():
                # Every call of fit compiles, so a short one is taken off.
                short, long = (seconds(entrant, *task, n) for n in (8, 8 + batches))
                times[name].append((long - short) / batches)
        medians = [statistics.median(each) for each in times.values()]
        columns.append([f"{1e6 * x:,.0f} ({x / medians[0]:.2f}×)" for x in medians])
    print_table("loop", ["µs a batch", *SIZES], list(zip(ENTRANTS, *columns, strict=True)))


if __name__ == "__main__":
    main()
