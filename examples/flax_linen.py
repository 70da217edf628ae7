"""Elastic averaging with a Flax linen TrainState: eight workers on whatever devices there are."""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import jaxdist

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")
model = nn.Sequential([nn.Dense(128), nn.relu, nn.Dense(10)])

workers = jaxdist.Workers(8)
tx = jaxdist.elastic_averaging(optax.adamw(1e-2), sync_every=10)
params = model.init(jax.random.key(0), images[:1])
state = workers.replicate(TrainState.create(apply_fn=model.apply, params=params, tx=tx))


@workers.map
def step(state, batch):
    def loss_fn(params):
        logits = state.apply_fn(params, batch["images"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


for rows in np.random.default_rng(0).integers(1500, size=(300, workers.size * 16)):
    state, loss = step(state, workers.shard({"images": images[rows], "labels": labels[rows]}))

trained = jaxdist.eval_params(state.opt_state, state.params)
print(jaxdist.metrics(state.opt_state))
print(f"accuracy {(model.apply(trained, images[1500:]).argmax(-1) == labels[1500:]).mean():.3f}")
