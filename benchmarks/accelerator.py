"""A whole training step of a transformer under each method, on whatever devices there are.

On accelerators it has 150 million parameters. On CPU it is tiny, and shows only that this runs.
"""

import functools
import time

import jax
import numpy as np
import optax
import scanned
from timing import interleaved, print_table, repeated

import jaxdist
from jaxdist import codecs

ADAMW, PERIOD = optax.adamw(1e-4), 12
diloco = functools.partial(jaxdist.diloco, ADAMW, sync_every=PERIOD)
METHODS = {
    "optax, no exchange": ADAMW,
    "synchronous": jaxdist.synchronous(ADAMW),
    "synchronous, 4 bits": jaxdist.synchronous(ADAMW, codec=codecs.quantize(4)),
    "synchronous, top_k": jaxdist.synchronous(ADAMW, codec=codecs.top_k(0.005)),
    "synchronous, power_sgd": jaxdist.synchronous(ADAMW, codec=codecs.power_sgd(4)),
    "diloco": diloco(),
    "streaming diloco, 4 bits": diloco(fragments=6, split_leaves=True, codec=codecs.quantize(4)),
}


def main():
    jax.config.update("jax_num_cpu_devices", 4)
    tiny = jax.default_backend() == "cpu"
    sizes, batch = ((6, 64, 128, 256), (4, 17)) if tiny else ((12, 768, 2048, 42496), (8, 513))
    devices = np.reshape(jax.devices(), (min(2, jax.device_count()), -1))
    workers = jaxdist.Workers(mesh=jax.sharding.Mesh(devices, ("workers", "fsdp")))
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: jax.device_put(rng.normal(0, 0.02, x.shape).astype("f4"), x.sharding),
        scanned.abstract(workers.mesh, *sizes),
    )
    tokens = workers.place(
        rng.integers(sizes[-1], size=(workers.size, *batch)), specs=jax.P("fsdp")
    )

    calls, compiling = {}, {}
    for name, tx in METHODS.items():
        state, step = (
            workers.replicate((params, tx.init(params))),
            workers.map(scanned.step_with(tx)),
        )
        start = time.perf_counter()
        state = jax.block_until_ready(step(state, tokens))
        compiling[name] = time.perf_counter() - start
        calls[name] = repeated(step, state, PERIOD, tokens)
    seconds = interleaved(calls, rounds=5)
    rows = [
        [
            name,
            f"{s / PERIOD * 1e3:.1f}",
            f"{s / seconds['optax, no exchange']:.2f}×",
            f"{compiling[name]:.0f}",
        ]
        for name, s in seconds.items()
    ]
    machine = f"{workers.size} × {devices.shape[1]} {devices.flat[0].device_kind}"
    print_table("accelerator", [machine, "ms a step", "Against optax", "Seconds to compile"], rows)


if __name__ == "__main__":
    main()
