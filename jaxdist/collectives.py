"""The only caller of `lax` collectives: axis names, varying types and the count of bytes."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdist import trees
from jaxdist.trees import Tree

AxisName: TypeAlias = str | tuple[str, ...] | None

DEFAULT_AXIS = "workers"

_aliases: contextvars.ContextVar[Mapping[str, tuple[str, ...]]] = contextvars.ContextVar("aliases")


def axis_names(axis_name: AxisName) -> tuple[str, ...]:
    """Checks an `axis_name` argument and returns it as a tuple."""
    if axis_name is None:
        return ()
    names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    if not all(isinstance(name, str) and name and "," not in name for name in names):
        raise TypeError(
            f"axis_name must be a string without commas, a tuple of them, or None for one "
            f"worker, but got {axis_name!r}."
        )
    return names


@contextlib.contextmanager
def aliased(aliases: Mapping[str, tuple[str, ...]]) -> Iterator[None]:
    """While tracing, lets one name stand for the real axes that workers are spread over."""
    token = _aliases.set(aliases)
    try:
        yield
    finally:
        _aliases.reset(token)


def _real_names(names: tuple[str, ...]) -> tuple[str, ...]:
    aliases = _aliases.get({})
    return tuple(dict.fromkeys(real for name in names for real in aliases.get(name, (name,))))


def is_bound(name: str) -> bool:
    try:
        lax.axis_size(_real_names((name,)))
    except NameError:
        return False
    return True


class Group:
    """The workers along some mapped axes, during one trace.

    `sent` adds up the operands of the collectives traced so far, and `received` what those bring
    in to one worker, taking an all-reduce to be a reduce-scatter and an all-gather.
    """

    def __init__(self, names: tuple[str, ...]) -> None:
        for name in names:
            if not is_bound(name):
                raise ValueError(
                    f"The axis {name!r} is not bound. Call update inside Workers.map, or inside a "
                    f"pmap, shard_map or vmap whose axis is called {name!r}. If yours has another "
                    "name, pass it as axis_name; for one worker and no map, pass axis_name=None."
                )
        self.names = _real_names(names)
        self._sizes = tuple(lax.axis_size(name) for name in self.names)
        self.size = math.prod(self._sizes)
        self.sent = 0
        self.received = 0

    def index(self) -> jax.Array:
        index = jnp.zeros((), jnp.int32)
        for name, size in zip(self.names, self._sizes, strict=True):
            index = index * size + lax.axis_index(name)
        return index

    def sum(self, tree: Tree) -> Tree:
        return self._all_reduce(_psum, tree)

    def max(self, tree: Tree) -> Tree:
        return self._all_reduce(lax.pmax, tree)

    def gather(self, x: jax.Array) -> jax.Array:
        """Every worker's `x`, stacked in worker order."""
        self._count(x, self.size - 1)
        shape = x.shape
        for name in reversed(self.names):  # a vmap axis and a mesh axis cannot go together
            x = lax.all_gather(x, name)
        return x.reshape(self.size, *shape)

    def all_to_all(self, x: jax.Array) -> jax.Array:
        """Sends row i of `x` to worker i; row j of the result came from worker j."""
        self._count(x, (self.size - 1) / self.size)
        blocks = x.reshape(*self._sizes, *x.shape[1:])
        for axis, name in enumerate(self.names):
            blocks = lax.all_to_all(blocks, name, axis, axis)
        return blocks.reshape(x.shape)

    def _all_reduce(self, reduce: Callable[..., Tree], tree: Tree) -> Tree:
        self._count(tree, 2 * (self.size - 1) / self.size)
        if not self.names:
            return tree
        if _pays_for_each_array(tree):
            flat, unflatten = ravel_pytree(tree)
            return unflatten(reduce(flat, self.names))
        return reduce(tree, self.names)

    def _count(self, operand: Tree, received_per_byte: float) -> None:
        self.sent += trees.nbytes(operand)
        self.received += round(trees.nbytes(operand) * received_per_byte)

    def check_not_summed(self, grads: Tree, params: Tree | None) -> None:
        """Refuses gradients that autodiff has summed over workers, as it does for replicas."""
        for name in self.names:
            if name not in _varying(lax.axis_index(name)):
                continue  # pmap, vmap and check_vma=False neither track nor sum
            suspects = trees.by_path(grads if params is None else params)
            replicated = [path for path, leaf in suspects.items() if name not in _varying(leaf)]
            if not replicated and name not in _varying(grads):
                replicated = list(suspects)
            if replicated:
                raise ValueError(
                    f"Leaf {trees.spell(replicated[0])} is replicated over the axis {name!r}, so "
                    "under shard_map(check_vma=True) autodiff has already summed its gradient "
                    "over the workers. Give each worker its own parameters: stack them with "
                    f"in_specs=P({name!r}), or differentiate and update with "
                    f"jax.lax.pcast(params, {name!r}, to='varying')."
                )


def _vmapped(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in jax.sharding.get_abstract_mesh().manual_axes)


def _psum(tree: Tree, names: tuple[str, ...]) -> Tree:
    """On CPU, jaxlib 0.10 sums along a vmap's axis 40 times slower than it multiplies by ones."""

    def add_up(leaf: jax.Array, name: str) -> jax.Array:
        if trees.dtype_of(leaf) not in (jnp.float32, jnp.float64):
            return lax.psum(leaf, name)
        stacked = lax.all_gather(leaf, name)
        return jnp.tensordot(jnp.ones(len(stacked), stacked.dtype), stacked, 1)

    vmapped = _vmapped(names) if jax.default_backend() == "cpu" else ()
    for name in vmapped:
        tree = jax.tree.map(functools.partial(add_up, name=name), tree)
    return lax.psum(tree, tuple(name for name in names if name not in vmapped))


def _pays_for_each_array(tree: Tree) -> bool:
    """Gloo takes its round trips once an array, so there one long array is faster than many."""
    mesh, leaves = jax.sharding.get_abstract_mesh(), jax.tree.leaves(tree)
    unsharded = all(name in mesh.manual_axes or size == 1 for name, size in mesh.shape.items())
    alike = len(leaves) > 1 and len({trees.dtype_of(leaf) for leaf in leaves}) == 1
    return alike and unsharded and jax.process_count() > 1 and jax.default_backend() == "cpu"


def _varying(tree: Tree) -> frozenset[str]:
    axes = (jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree))
    return frozenset().union(*axes)


def _vary(leaf: Any, axes: frozenset[str]) -> Any:
    missing = axes - _varying(leaf)
    return lax.pcast(leaf, tuple(sorted(missing)), to="varying") if missing else leaf


def vary_with(tree: Tree, source: Tree) -> Tree:
    """Marks every leaf of `tree` as varying over the axes that anything in `source` does."""
    axes = _varying(source)
    return jax.tree.map(lambda leaf: _vary(leaf, axes), tree)


def vary_like(tree: Tree, like: Tree) -> Tree:
    """Marks each leaf of `tree` as varying over the axes that its twin in `like` does."""
    return jax.tree.map(lambda leaf, twin: _vary(leaf, _varying(twin)), tree, like)


def branch(
    predicate: Any,
    names: tuple[str, ...],
    if_true: Callable[[], Tree],
    if_false: Callable[[], Tree],
) -> Tree:
    """`lax.cond` on a predicate that all workers along `names` agree on.

    Only the branch taken runs, also under `vmap`, and the branches may differ in varying type.
    """
    mesh_axes = jax.sharding.get_abstract_mesh().manual_axes
    batched = _vmapped(_real_names(names))
    if batched:  # vmap would turn a batched cond into a select, which runs both branches
        predicate = lax.pmax(predicate, batched)
    if not any(_varying(lax.axis_index(name)) for name in mesh_axes):
        return lax.cond(predicate, if_true, if_false)

    types = [jax.eval_shape(if_true), jax.eval_shape(if_false)]

    def widest(fn: Callable[[], Tree]) -> Callable[[], Tree]:
        return lambda: jax.tree.map(lambda x, *twins: _vary(x, _varying(twins)), fn(), *types)

    return lax.cond(predicate, widest(if_true), widest(if_false))
