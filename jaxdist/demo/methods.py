"""The methods that the demo compares, with settings that suit a short run."""

from collections.abc import Callable

import optax

import jaxdist

Method = Callable[[optax.GradientTransformation], optax.GradientTransformation]

LEARNING_RATE = 8e-3

METHODS: dict[str, Method] = {
    "synchronous": jaxdist.synchronous,
    "elastic_averaging": lambda adam: jaxdist.elastic_averaging(adam, sync_every=10),
    "local_sgd": lambda adam: jaxdist.local_sgd(adam, sync_every=50),
    "diloco": lambda adam: jaxdist.diloco(
        adam, sync_every=50, outer_learning_rate=1.0, outer_momentum=0.6
    ),
}


def adam(steps: int, learning_rate: float = LEARNING_RATE) -> optax.GradientTransformation:
    """Adam with a warm-up and a cosine decay."""
    return optax.adam(optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 20, steps))
