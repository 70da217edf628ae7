"""The extra arguments by which optax hands an optimizer the loss, such as `value`."""

import functools
from collections.abc import Callable, Mapping

import jax
import optax

from jaxdist.base import varying
from jaxdist.base.collectives import Group
from jaxdist.base.trees import Tree, keep_dtypes, map_floats, widen

_OFFERS = ("value", "flush")  # what a driver passes unasked


def offering(extra: Mapping[str, Tree], call: Callable[[dict[str, Tree]], Tree]) -> Tree:
    """`call(extra)`, while tracing. optax asks optimizers to ignore extras, but not all do."""
    try:
        return call(dict(extra))
    except TypeError as error:
        unwanted = [
            name for name in _OFFERS if f"unexpected keyword argument {name!r}" in str(error)
        ]
        if not extra.keys() & unwanted:
            raise
    return offering({name: x for name, x in extra.items() if name not in unwanted}, call)


def mean_value(value: Tree, axes: tuple[str, ...]) -> Tree:
    """The workers' mean. If no optimizer reads it, its collective is compiled away."""
    group = Group(axes)
    return map_floats(lambda x: group.sum(widen(x)) / group.size, value)


def of_mean_loss(extra: Mapping[str, Tree], mean: Callable[[Tree], Tree]) -> dict[str, Tree]:
    """`extra`, with what it tells of one worker's loss turned into that of the workers' mean."""

    def alike(tree: Tree) -> Tree:
        return varying.vary_like(keep_dtypes(mean(tree), tree), tree)

    function = functools.partial(_mean_function, alike)
    ways: dict[str, Callable[[Tree], Tree]]
    ways = {"value": mean, "grad": alike, "value_fn": function, "obj_fn": function}
    return {
        name: ways[name](x) if name in ways and x is not None else x for name, x in extra.items()
    }


def _mean_function(mean: Callable[[Tree], Tree], loss: Callable[..., Tree]) -> Callable[..., Tree]:
    """The derivative of a plain mean would be only the worker's own part of the gradient."""

    @functools.wraps(loss)  # a line search reads its signature
    def shared(params: Tree, **options: Tree) -> Tree:
        own = functools.partial(loss, **options)

        def with_slope(at: tuple[Tree], along: tuple[Tree]) -> tuple[Tree, Tree]:
            value, grads = mean(jax.value_and_grad(own)(*at))
            return value, keep_dtypes(
                optax.tree.real(optax.tree.sum(optax.tree.mul(grads, *along))), value
            )

        pooled = jax.custom_jvp(lambda at: mean(own(at)))
        pooled.defjvp(with_slope)
        return pooled(params)

    return shared
