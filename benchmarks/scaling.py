"""How step time, compile time and memory grow with the parameters, the leaves and the workers."""

import time

import jax
import jax.numpy as jnp
import optax
from timing import KEPT, interleaved, page_faults, print_table, repeated

import jaxdist
from jaxdist import codecs

ADAM, STEPS = optax.adam(1e-3), 10
METHODS = {
    "optax, no exchange": ADAM,
    "synchronous": jaxdist.synchronous(ADAM),
    "diloco, 4 bits": jaxdist.diloco(ADAM, sync_every=STEPS, codec=codecs.quantize(4)),
    "gradient_sharing": jaxdist.gradient_sharing(ADAM),
}
SIZES = {  # parameters, leaves, workers
    "base": (10**6, 10, 2),
    "10× parameters": (10**7, 10, 2),
    "10× leaves": (10**6, 100, 2),
    "10× workers": (10**6, 10, 20),
}


def prepared(tx, parameters, leaves, count):
    def step(state, grads):
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    workers = jaxdist.Workers(count)
    grads = jax.random.normal(jax.random.key(0), (leaves, count, parameters // leaves))
    params, grads = [jnp.zeros(parameters // leaves)] * leaves, workers.place(list(grads))
    step, state = workers.map(step), workers.replicate((params, tx.init(params)))
    start = time.perf_counter()
    memory = step.lower(state, grads).compile().memory_analysis()
    held = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e6
    return repeated(step, state, STEPS, grads), time.perf_counter() - start, held


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    rows = []
    for method, tx in METHODS.items():
        field = {name: prepared(tx, *size) for name, size in SIZES.items()}
        seconds = interleaved({name: entry[0] for name, entry in field.items()}, rounds=5)
        figures = {name: (seconds[name] / STEPS * 1e3, *field[name][1:]) for name in SIZES}
        base = figures.pop("base")
        growth = [
            " / ".join(f"{x / y:.1f}×" for x, y in zip(f, base, strict=True))
            for f in figures.values()
        ]
        faults = " / ".join(f"{page_faults(entry[0], STEPS):,}" for entry in field.values())
        rows.append([method, "{:.1f} ms / {:.1f} s / {:.0f} MB".format(*base), *growth, faults])
    print_table(f"scaling{KEPT}", ["Step / compile / memory", *SIZES, "Page faults a step"], rows)


if __name__ == "__main__":
    main()
