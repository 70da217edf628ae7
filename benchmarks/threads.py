"""A straggler under each protocol, and the parameter server's round trips."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from timing import interleaved, print_table

import jaxdist
from jaxdist.demo import methods, run, text

STEPS, TARGET, TRIPS = 200, 2.0, 100


def straggler():
    corpus, rates, times = text.Corpus.of(text.read_text(None)), {}, {}
    for seed in range(3):
        for protocol in jaxdist.CommunicationProtocol:
            options = {"steps": STEPS, "workers": 4, "points": 20, "straggler": 5, "seed": seed}
            curve = run.train(corpus, methods.adam(STEPS), protocol=protocol, **options).curve
            first, last = curve[1], curve[-1]  # past the compilation
            rates.setdefault(protocol, []).append(
                4 * (last.step - first.step) / (last.seconds - first.seconds)
            )
            reached = (point.seconds for point in curve if point.loss <= TARGET)
            times.setdefault(protocol, []).append(next(reached, np.inf))
    base, rows = statistics.median(rates["synchronous"]), []
    for protocol in rates:
        rate, seconds = statistics.median(rates[protocol]), statistics.median(times[protocol])
        rows.append([protocol, f"{rate:.0f}", f"{rate / base:.2f}×", f"{seconds:.1f}"])
    print_table(
        "straggler",
        ["Protocol", "Batches a second", "Against lockstep", f"Seconds to loss {TARGET}"],
        rows,
    )


def round_trips():
    values = np.random.default_rng(0).normal(size=(4, 500, 500)).astype("f4")
    tx = optax.adam(1e-3)
    server = jaxdist.host.ParameterServer(list(values), tx, workers=1)
    grads = [jnp.array(leaf) for leaf in values]
    params = [torch.nn.Parameter(torch.tensor(leaf)) for leaf in values]
    for param in params:
        param.grad = param.detach().clone()
    adam = torch.optim.Adam(params, fused=True)
    weights = [jnp.array(leaf) for leaf in values]
    moments = tx.init(weights)

    @jax.jit(donate_argnums=0)
    def step(moments, weights, grads):
        updates, moments = tx.update(grads, moments, weights)
        return moments, optax.apply_updates(weights, updates)

    def without_server():
        nonlocal moments, weights
        for _ in range(TRIPS):
            moments, weights = jax.block_until_ready(step(moments, weights, grads))

    def ours():
        for _ in range(TRIPS):
            pulled, version = server.pull(0)
            jax.block_until_ready(pulled)
            server.push(0, grads, version)
        return server.pull(0)

    def theirs(threads):
        torch.set_num_threads(threads)
        for _ in range(TRIPS):
            adam.step()
            for param in params:
                param.detach().clone()

    seconds = interleaved(
        {
            "jaxdist": ours,
            "optax's jitted step, with no server": without_server,
            "PyTorch, one thread": lambda: theirs(1),
            "PyTorch, two threads": lambda: theirs(2),
        }
    )
    print_table(
        "server",
        ["", "Round trips a second"],
        [[name, f"{TRIPS / s:.0f}"] for name, s in seconds.items()],
    )


if __name__ == "__main__":
    round_trips()
    straggler()
