"""The methods that the demo compares, with settings that suit a short run."""

import functools
from collections.abc import Callable

import optax

import jaxdist
from jaxdist import codecs

Method = Callable[[optax.GradientTransformation], optax.GradientTransformation]

LEARNING_RATE = 8e-3

_diloco = functools.partial(
    jaxdist.diloco, sync_every=50, outer_learning_rate=1.0, outer_momentum=0.6
)

METHODS: dict[str, Method] = {
    "synchronous": jaxdist.synchronous,
    "elastic_averaging": lambda adam: jaxdist.elastic_averaging(adam, sync_every=10),
    "local_sgd": lambda adam: jaxdist.local_sgd(adam, sync_every=50),
    "diloco": _diloco,
    "diloco_4bit": lambda adam: _diloco(adam, codec=codecs.quantize(4)),
    "streaming_diloco": lambda adam: _diloco(adam, codec=codecs.quantize(4), fragments=2),
    "gradient_sharing": jaxdist.gradient_sharing,
    "threshold": lambda adam: jaxdist.synchronous(adam, codec=codecs.threshold()),
    "top_k": lambda adam: jaxdist.synchronous(adam, codec=codecs.top_k(0.005)),
    "power_sgd": lambda adam: jaxdist.synchronous(adam, codec=codecs.power_sgd(4)),
}


def adam(steps: int, learning_rate: float = LEARNING_RATE) -> optax.GradientTransformation:
    """Adam with a warm-up and a cosine decay."""
    return optax.adam(optax.warmup_cosine_decay_schedule(0, learning_rate, steps // 20, steps))
