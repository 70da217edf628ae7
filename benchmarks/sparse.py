"""A training step on an embedding table: by rows, whole, and with PyTorch's sparse optimizers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from timing import interleaved, print_table

import jaxdist

WIDTH, LOOKUPS, STEPS = 64, 1024, 200
OPTIMIZERS = {
    "SGD": (optax.sgd, torch.optim.SGD),
    "Adagrad": (optax.adagrad, torch.optim.Adagrad),
    "Adam": (optax.adam, torch.optim.SparseAdam),
}
TARGETS = np.random.default_rng(0).normal(size=(LOOKUPS, WIDTH)).astype("f4")


def zipf_batches(rows):
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, rows + 1)
    return rng.permutation(rows)[rng.choice(rows, (STEPS, LOOKUPS), p=weights / weights.sum())]


def in_jax(rows, tx, by_rows, steps):
    def loss(table, ids):
        return ((table[ids] - TARGETS) ** 2).mean()

    grad = jaxdist.sparse_value_and_grad(loss, tables="*") if by_rows else jax.value_and_grad(loss)
    tx, table = jaxdist.lazy(tx) if by_rows else tx, jnp.ones((rows, WIDTH))

    @jax.jit(donate_argnums=0)
    def step(state, ids):
        value, grads = grad(state[0], ids)
        updates, opt_state = tx.update(grads, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), value

    state, batches = (table, tx.init(table)), itertools.cycle(list(jnp.int32(zipf_batches(rows))))

    def call():
        nonlocal state
        for ids in itertools.islice(batches, steps):
            state, _ = step(state, ids)
        return state

    return call


def in_torch(rows, optimizer, threads):
    table, targets = torch.nn.Embedding(rows, WIDTH, sparse=True), torch.from_numpy(TARGETS)
    optimizer, batches = (
        optimizer(table.parameters(), lr=0.01),
        torch.from_numpy(zipf_batches(rows)),
    )

    def call():
        torch.set_num_threads(threads)
        for ids in batches:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(table(ids), targets).backward()
            optimizer.step()

    return call


def main():
    torch.sparse.check_sparse_tensor_invariants.disable()
    rows = []
    for name, (ours, theirs) in OPTIMIZERS.items():
        seconds = interleaved(
            {
                "rows": in_jax(10**6, ours(0.01), True, STEPS),
                "small": in_jax(10**4, ours(0.01), True, STEPS),
                "dense": in_jax(10**6, ours(0.01), False, 2),
                **{threads: in_torch(10**6, theirs, threads) for threads in (1, 2)},
            },
            rounds=7,
        )
        lazy, small, peer = (
            s / STEPS for s in (seconds["rows"], seconds["small"], min(seconds[1], seconds[2]))
        )
        others = [f"{t * 1e6:,.0f} ({t / lazy:,.1f}×)" for t in (seconds["dense"] / 2, peer)]
        rows.append([name, f"{lazy * 1e6:.0f}", *others, f"{lazy / small:.2f}×"])
    print_table(
        "sparse",
        ["µs a step", "jaxdist", "Dense optax", "PyTorch sparse", "Against 10⁴ rows"],
        rows,
    )


if __name__ == "__main__":
    main()
