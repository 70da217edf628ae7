"""One device's memory for 7 billion parameters on 2 × 32 devices: compiled, and never built."""

import jax
import optax
import scanned
from timing import print_table

import jaxdist
from jaxdist import codecs

SIZES, TOKENS, FRAGMENTS = (32, 4096, 11008, 64000), (32, 33), 8
ADAMW = optax.adamw(1e-4)
ENTRANTS = {
    "optax, no exchange": ADAMW,
    "streaming diloco, 4 bits": jaxdist.diloco(
        ADAMW, sync_every=32, fragments=FRAGMENTS, split_leaves=True, codec=codecs.quantize(4)
    ),
}


def peak(step, state, argument):
    """Bytes on one device: (the arguments, and all else)."""
    memory = step.lower(state, argument).compile().memory_analysis()
    fresh = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes, memory.temp_size_in_bytes + fresh


def updating(tx):
    def step(state, grads):
        updates, opt_state = tx.update(grads, state[1], state[0])
        return optax.apply_updates(state[0], updates), opt_state

    return step


def main():
    jax.config.update("jax_num_cpu_devices", 64)
    mesh = jax.make_mesh((2, 32), ("workers", "fsdp"), (jax.sharding.AxisType.Auto,) * 2)
    workers, params = jaxdist.Workers(mesh=mesh), scanned.abstract(mesh, *SIZES)
    specs = jax.tree.map(lambda leaf: leaf.sharding.spec, params)
    model = sum(4 * leaf.size for leaf in jax.tree.leaves(params)) / 32
    tokens = workers.replicate(jax.ShapeDtypeStruct(TOKENS, "i4"), specs=jax.P("fsdp"))
    rows = []
    for name, tx in ENTRANTS.items():
        state = workers.replicate((params, jax.eval_shape(tx.init, params)), specs=specs)
        share = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) / 64
        held, whole = peak(workers.map(scanned.step_with(tx)), state, tokens)
        _, alone = peak(workers.map(updating(tx)), state, workers.replicate(params))
        ratio = (held + alone) / (share + model / FRAGMENTS)
        rows.append(
            [name, *(f"{x / 1e9:.2f}" for x in (share, held, alone, whole)), f"{ratio:.2f}×"]
        )
    header = ["State's share", "Held", "Scratch: optimizer", "Scratch: whole step", "Ratio"]
    print_table("memory", ["GB a device", *header], rows)


if __name__ == "__main__":
    main()
