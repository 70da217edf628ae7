"""Worker loops of your own around a parameter server, with a bound on how far any may lead."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

from jaxdist import StalenessPolicy, staleness
from jaxdist.host import ParameterServer

WORKERS = 4
images, labels = load_digits(return_X_y=True)
images = (images / 16).astype("float32")


@jax.jit
@jax.grad
def gradient(weights, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(x @ weights, y).mean()


policy = StalenessPolicy(compensation=staleness.inverse, max_lead=8)
server = ParameterServer(
    np.zeros((64, 10), "float32"), optax.adam(2e-2), workers=WORKERS, policy=policy
)


def work(worker_id):
    try:
        for rows in np.random.default_rng(worker_id).integers(1500, size=(300, 32)):
            weights, version = server.pull(worker_id)
            server.push(worker_id, gradient(weights, images[rows], labels[rows]), version)
    finally:
        server.leave(worker_id)  # or the others would wait for this worker for ever


with ThreadPoolExecutor(WORKERS) as pool:
    list(pool.map(work, range(WORKERS)))

trained, _ = server.pull(0)
print(server.metrics())
print(f"accuracy {((images[1500:] @ trained).argmax(-1) == labels[1500:]).mean():.3f}")
