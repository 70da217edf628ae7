"""A transformer with scanned layers, in plain JAX, for the benchmarks of sharded models."""

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec as P

HEAD = 64


def shapes(layers, width, hidden, vocabulary):
    """Each leaf's shape, and its spec for FSDP."""
    matrices = dict.fromkeys(("query", "key", "value", "out"), (width, width))
    matrices |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    blocks = {name: ((layers, *shape), P(None, "fsdp")) for name, shape in matrices.items()}
    blocks["norms"] = ((layers, 2, width), P())
    table = ((vocabulary, width), P(None, "fsdp"))
    return {"embed": table, "blocks": blocks, "head": table}


def abstract(mesh, *sizes):
    def described(leaf):
        return jax.ShapeDtypeStruct(leaf[0], "f4", sharding=jax.NamedSharding(mesh, leaf[1]))

    return jax.tree.map(described, shapes(*sizes), is_leaf=lambda node: isinstance(node, tuple))


def loss(params, tokens):
    def by_example(x):
        return jax.lax.with_sharding_constraint(x, P("fsdp"))

    @jax.checkpoint
    def block(x, w):
        y = jax.nn.standardize(x) * (1 + w["norms"][None, :1])
        q, k, v = ((y @ w[n]).reshape(*x.shape[:2], -1, HEAD) for n in ("query", "key", "value"))
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["out"]
        y = jax.nn.standardize(by_example(x)) * (1 + w["norms"][None, 1:])
        return by_example(x + (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]), None

    x, _ = jax.lax.scan(block, by_example(params["embed"][tokens[:, :-1]]), params["blocks"])
    logits = jnp.einsum("btw,vw->btv", jax.nn.standardize(x), params["head"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def step_with(tx):
    def step(state, tokens):
        params, opt_state = state
        updates, opt_state = tx.update(jax.grad(loss)(params, tokens), opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    return step
