"""How fast the codecs find and encode 1 in 128 of ten million floats."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from timing import interleaved, print_table, repeated

import jaxdist
from jaxdist import codecs

SIZE, KEPT = 10**7, 10**7 // 128


def selecting(codec, values):
    state, key = codec.init(SIZE), jax.random.key(0)
    return functools.partial(jax.jit(codec.encode), values, state, key)


def whole_step(codec, values):
    """Error feedback, encoding, packing, decoding and applying, for one worker."""
    tx = jaxdist.synchronous(optax.identity(), codec=codec, axis_name=None)

    @jax.jit(donate_argnums=0)
    def step(state, grads):
        updates, opt_state = tx.update(grads, state[1])
        return optax.apply_updates(state[0], updates), opt_state

    return repeated(step, (jnp.zeros_like(values), tx.init(values)), 1, values)


def main():
    host = np.random.default_rng(0).normal(size=SIZE).astype("f4")
    values, tensor, spare = jnp.array(host), torch.from_numpy(host), np.ones_like(host)
    level = float(np.quantile(np.abs(host), 1 - 0.9 / 128))
    nonzero = jax.jit(lambda x: jnp.nonzero(jnp.abs(x) >= level, size=KEPT))
    lax_top_k = jax.jit(lambda x: jax.lax.top_k(jnp.abs(x), KEPT))
    threshold, top_k = codecs.threshold(density=0.9 / 128), codecs.top_k(1 / 128)
    whole = {"threshold": threshold, "top_k": top_k}
    whole |= {"quantize(4)": codecs.quantize(4), "cast": codecs.cast("bfloat16")}
    whole |= {f"signs({bits})": codecs.signs(bits) for bits in (1, 2)}
    whole |= {"tile_top_k(1/32)": codecs.tile_top_k(1 / 32)}
    seconds = interleaved(
        {
            "memcpy": lambda: np.copyto(spare, host),
            "jnp.nonzero": lambda: nonzero(values),
            "lax.top_k": lambda: lax_top_k(values),
            "torch.topk": lambda: torch.topk(tensor.abs(), KEPT, sorted=False) and None,
            "threshold selection": selecting(threshold, values),
            "top_k selection": selecting(top_k, values),
            **{f"whole step, {name}": whole_step(codec, values) for name, codec in whole.items()},
            # A matrix has its rows looked over too.
            **{
                f"whole step, {name}, matrix": whole_step(whole[name], values.reshape(-1, 1000))
                for name in ("signs(1)", "signs(2)")
            },
        }
    )
    best_top_k = min("lax.top_k", "torch.topk", key=seconds.get)
    peers = {"threshold selection": "jnp.nonzero", "top_k selection": best_top_k}
    rows = []
    for name, time in seconds.items():
        gain = (
            f"{seconds[peers[name]] / time:.1f}× faster than {peers[name]}" if name in peers else ""
        )
        rows.append([name, f"{time * 1e3:.1f}", f"{time / seconds['memcpy']:.1f}", gain])
    print_table("encoding", ["", "ms", "memcpys", "Against the peer"], rows)


if __name__ == "__main__":
    main()
