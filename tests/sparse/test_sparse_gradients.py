"""Row gradients against JAX's own dense ones."""

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close

import jaxdist
from jaxdist import RowSparse, sparse_value_and_grad

RNG = np.random.default_rng(0)
PARAMS = {
    name: jnp.array(RNG.normal(size=shape), "f4")
    for name, shape in {"table": (9, 4), "table1d": (9,), "dense": (4, 4)}.items()
}
IDS = jnp.array([[1, 3, 3], [8, 0, 1]])

LOOKUPS = {
    "index": lambda p, i: p["table"][i] @ p["dense"],
    "take": lambda p, i: jnp.take(p["table"], i, axis=0, fill_value=0.5),
    "take clipped": lambda p, i: jnp.take(p["table"], i, axis=0, mode="clip"),
    "one-dimensional": lambda p, i: p["table1d"][i] * jnp.take(p["table1d"], i[::-1], mode="wrap"),
    "two tables": lambda p, i: p["table"][i] * p["table1d"][i][..., None] + p["table"][i[::-1]],
    "scalars": lambda p, i: p["table"][i[0, 0]] * p["table"][-1] + p["table"][2:7:3, 1].sum(),
    "columns": lambda p, i: p["table"][i, 1:3] * p["table"][i, i % 4][..., None],
    "vmap": lambda p, i: jax.vmap(jax.vmap(lambda j: p["table"][j]))(i),
    "jit": lambda p, i: jax.jit(lambda p: jax.nn.relu(p["table"][i]))(p),
    "remat": lambda p, i: jax.checkpoint(lambda p: jnp.tanh(p["table"][i] @ p["dense"]))(p),
    "cast": lambda p, i: p["table"].astype("f2")[i].astype("f4"),
    "dependent": lambda p, i: p["table"][p["table"][i].argmax(-1)],
    "then a scan": lambda p, i: jax.lax.scan(
        lambda h, x: (h * x, h), p["table"][i[0]], p["table"][i]
    )[1],
    "read whole": lambda p, i: p["table"][i] / jnp.linalg.norm(jax.lax.stop_gradient(p["table"])),
    "narrow indices": lambda p, i: p["table"][(i % 9).astype("uint8")],
}


def dense(grads):
    is_rows = lambda x: isinstance(x, RowSparse)  # noqa: E731
    return jax.tree.map(lambda x: x.to_dense() if is_rows(x) else x, grads, is_leaf=is_rows)


@pytest.mark.parametrize("name", LOOKUPS)
def test_equal_to_dense_gradients(name):
    def loss(params, ids):
        return jnp.sin(LOOKUPS[name](params, ids)).sum()

    ours = jax.jit(sparse_value_and_grad(loss, tables="table*"))
    theirs = jax.jit(jax.value_and_grad(loss))

    @settings(max_examples=20)
    @given(st.lists(st.integers(-12, 12), min_size=6, max_size=6))
    def check(ids):
        ids = np.reshape(ids, (2, 3))
        value, grads = ours(PARAMS, ids)
        assert isinstance(grads["table"], RowSparse)
        assert_close((value, dense(grads)), theirs(PARAMS, ids), 1e-2 if name == "cast" else 1e-5)

    check()


def test_remat_is_kept_and_effects_happen_once():
    calls = []

    def loss(params):
        jax.debug.callback(calls.append, params["dense"][0, 0])
        return LOOKUPS["remat"](params, IDS).sum(), jnp.abs(params["table"]).max()

    grad = sparse_value_and_grad(loss, tables=["table"], has_aux=True)
    assert "prevent_cse=True" in str(jax.make_jaxpr(grad)(PARAMS))
    (_, largest), _ = jax.block_until_ready(jax.jit(grad)(PARAMS))
    assert (largest, len(calls)) == (np.abs(PARAMS["table"]).max(), 1)


@pytest.mark.parametrize(
    ("loss", "tables", "message"),
    [
        (lambda p: (p["table"][IDS] @ p["table"].T).sum(), "table", "'table' is used whole.*Tied"),
        (lambda p: p["table"][1].sum() + (p["table"] ** 2).sum(), "table", "'table' is used whole"),
        (
            lambda p: jax.lax.map(lambda i: p["table"][i], IDS).sum(),
            "table",
            "by scan.*Look the rows up first",
        ),
        (lambda p: p["table"].sum(), ["table", "embed*"], r"'embed\*'.*matches no.*table1d"),
    ],
)
def test_what_cannot_be_sparse_is_refused(loss, tables, message):
    with pytest.raises(ValueError, match=message):
        sparse_value_and_grad(loss, tables=tables)(PARAMS)


def test_linen_through_train_state():
    model = nn.Sequential([nn.Embed(9, 4), nn.Dense(2)])
    params = model.init(jax.random.key(0), IDS)
    loss = lambda params: (model.apply(params, IDS) ** 2).sum()  # noqa: E731
    grads = sparse_value_and_grad(loss, tables="params/layers_0/embedding")(params)[1]
    state = TrainState.create(apply_fn=None, params=params, tx=jaxdist.lazy(optax.sgd(1.0)))
    assert_close(
        state.apply_gradients(grads=grads).params, optax.tree.sub(params, jax.grad(loss)(params))
    )


def test_nnx_through_its_optimizer():
    def train(tx, value_and_grad):
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(nnx.Embed(9, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            graph, params = nnx.split(model, nnx.Param)
            grad = value_and_grad(lambda params: (nnx.merge(graph, params)(IDS) ** 2).sum())
            optimizer.update(model, grad(params)[1])

        for _ in range(2):
            step(model, optimizer)
        return nnx.state(model)

    tx = optax.adagrad(0.1)
    ours = train(jaxdist.lazy(tx), lambda fn: sparse_value_and_grad(fn, tables="*/embedding"))
    assert_close(ours, train(tx, jax.value_and_grad))


def test_haiku_and_equinox():
    model = hk.without_apply_rng(hk.transform(lambda ids: hk.Embed(9, 4)(ids)))
    for params, apply, table in [
        (model.init(jax.random.key(0), IDS), lambda p: model.apply(p, IDS), "embed/embeddings"),
        (eqx.nn.Embedding(9, 4, key=jax.random.key(0)), lambda p: jax.vmap(p)(IDS[0]), "weight"),
    ]:
        loss = lambda params, apply=apply: (apply(params) ** 2).sum()  # noqa: E731
        grads = sparse_value_and_grad(loss, tables=table)(params)[1]
        assert_close(dense(grads), jax.grad(loss)(params))
