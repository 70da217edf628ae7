"""An Equinox model, trained by one call to fit."""

import equinox as eqx
import jax
import optax
from sklearn.datasets import load_digits

import jaxdist

images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")
model = eqx.nn.MLP(64, 10, width_size=128, depth=1, key=jax.random.key(0))
params, static = eqx.partition(model, eqx.is_inexact_array)


def loss_fn(params, batch):
    logits = jax.vmap(eqx.combine(params, static))(batch[0])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


tx = jaxdist.local_sgd(optax.adam(1e-2), sync_every=25, warmup_steps=20)
result = jaxdist.fit(loss_fn, params, tx, (images[:1500], labels[:1500]), steps=300, workers=4)

trained = jax.vmap(eqx.combine(result.params, static))
print(result.metrics)
print(f"accuracy {(trained(images[1500:]).argmax(-1) == labels[1500:]).mean():.3f}")
