"""What wrapping an optimizer costs, in step time and in memory."""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P
from timing import KEPT, interleaved, page_faults, print_table, repeated

import jaxdist

ADAM, STEPS, BATCH = optax.adam(1e-4), 2, 64
MODELS = {"4 leaves of 1024²": (4, 1024), "200 leaves of 64²": (200, 64)}
NEVER = 10**9  # a period that keeps every timed step local
PERIODIC = {
    "elastic_averaging": jaxdist.elastic_averaging(ADAM, sync_every=NEVER),
    "local_sgd": jaxdist.local_sgd(ADAM, sync_every=NEVER),
    "diloco": jaxdist.diloco(ADAM, sync_every=NEVER),
}


def loss(layers, x):
    for weights in layers:
        x = x + 0.1 * jnp.tanh(x @ weights)
    return jnp.mean(x**2)


def step_with(tx, reduce=lambda grads: grads):
    def step(state, x):
        params, opt_state = state
        updates, opt_state = tx.update(reduce(jax.grad(loss)(params, x)), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    return step


def entrants(workers, params, batch):
    """Each entrant's compiled step and arguments. The two baselines use nothing of jaxdist."""
    x = jax.random.normal(jax.random.key(0), (workers.size * batch, len(params[0])))
    split = P("workers")

    def baseline(step):
        # Declared replicated even where workers differ: the cheapest way to time them.
        mapped = jax.shard_map(
            step, mesh=workers.mesh, in_specs=(P(), split), out_specs=P(), check_vma=False
        )
        state = jax.tree.map(jnp.copy, (params, ADAM.init(params)))
        state = jax.device_put(state, jax.NamedSharding(workers.mesh, P()))
        placed = jax.device_put(x, jax.NamedSharding(workers.mesh, split))
        return jax.jit(mapped, donate_argnums=0), state, placed

    def ours(tx):
        state = workers.replicate((params, tx.init(params)))
        return workers.map(step_with(tx)), state, workers.shard(x)

    return {
        "pmean": baseline(step_with(ADAM, lambda grads: jax.lax.pmean(grads, "workers"))),
        "synchronous": ours(jaxdist.synchronous(ADAM)),
        "optax": baseline(step_with(ADAM)),
        **{name: ours(tx) for name, tx in PERIODIC.items()},
    }


def main():
    jax.config.update("jax_num_cpu_devices", 2)
    workers, rows = jaxdist.Workers(), []
    for model, (depth, width) in MODELS.items():
        params = list(jax.random.normal(jax.random.key(1), (depth, width, width)) / width**0.5)
        field = entrants(workers, params, BATCH)
        memory = {
            name: step.lower(state, x).compile().memory_analysis()
            for name, (step, state, x) in field.items()
        }
        calls = {name: repeated(step, state, STEPS, x) for name, (step, state, x) in field.items()}
        seconds = interleaved(calls, rounds=75)
        for name in ("synchronous", *PERIODIC):
            base, size = "pmean" if name == "synchronous" else "optax", 4 * depth * width**2
            kept = memory[name].argument_size_in_bytes - memory[base].argument_size_in_bytes
            scratch = memory[name].temp_size_in_bytes - memory[base].temp_size_in_bytes
            times = [f"{seconds[entrant] / STEPS * 1e3:.1f}" for entrant in (name, base)]
            ratio = f"{seconds[name] / seconds[base]:.2f}× {base}"
            faults = f"{page_faults(calls[name], STEPS):,} / {page_faults(calls[base], STEPS):,}"
            copies = [f"{kept / size:.2f}", f"{scratch / size:+.2f}"]
            rows.append([model, name, *times, ratio, *copies, faults])
    header = ["Model", "Method", "ms", "Baseline ms", "Ratio", "Extra copies", "Scratch copies"]
    header.append("Page faults / baseline's")
    print_table(f"overhead{KEPT}", header, rows)


if __name__ == "__main__":
    main()
