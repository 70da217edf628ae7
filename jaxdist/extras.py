"""The extra argument that `fit` offers to optimizers: the loss, as `value`."""

from collections.abc import Callable, Mapping

from jaxdist.base.collectives import Group
from jaxdist.base.trees import Tree, map_floats, widen


def offering(extra: Mapping[str, Tree], call: Callable[[dict[str, Tree]], Tree]) -> Tree:
    """`call(extra)`, while tracing. optax asks optimizers to ignore extras, but not all do."""
    try:
        return call(dict(extra))
    except TypeError as error:
        if "unexpected keyword argument 'value'" not in str(error):
            raise
    return call({name: x for name, x in extra.items() if name != "value"})


def mean_value(value: Tree, axes: tuple[str, ...]) -> Tree:
    """The workers' mean. If no optimizer reads it, its collective is compiled away."""
    group = Group(axes)
    return map_floats(lambda x: group.sum(widen(x)) / group.size, value)
