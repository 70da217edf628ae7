"""Collectives over the workers' axes, and the count of their bytes."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxdist.base import trees, varying
from jaxdist.base.trees import Tree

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


def real_names(names: tuple[str, ...]) -> tuple[str, ...]:
    aliases = _aliases.get({})
    return tuple(dict.fromkeys(real for name in names for real in aliases.get(name, (name,))))


def is_bound(name: str) -> bool:
    try:
        lax.axis_size(real_names((name,)))
    except NameError:
        return False
    return True


class Group:
    """The workers along some mapped axes, during one trace.

    `sent` adds up the operands of the collectives traced so far, and `received` what those bring
    in to one worker, taking an all-reduce to be a reduce-scatter and an all-gather.
    """

    def __init__(
        self, names: tuple[str, ...], indices: Mapping[str, jax.Array] | None = None
    ) -> None:
        self._indices = indices  # inside a nested shard_map, XLA cannot tell an outer axis's
        for name in names:
            if not is_bound(name):
                raise ValueError(
                    f"The axis {name!r} is not bound. Call update inside Workers.map, or inside a "
                    f"pmap, shard_map or vmap whose axis is called {name!r}. If yours has another "
                    "name, pass it as axis_name; for one worker and no map, pass axis_name=None."
                )
        self.names = real_names(names)
        self._sizes = tuple(lax.axis_size(name) for name in self.names)
        self.size = math.prod(self._sizes)
        self.sent = 0
        self.received = 0

    def index(self) -> jax.Array:
        index = jnp.zeros((), jnp.int32)
        for name, size in zip(self.names, self._sizes, strict=True):
            index = index * size + (self._indices[name] if self._indices else lax.axis_index(name))
        return index

    def sum(self, tree: Tree) -> Tree:
        return self._all_reduce(_psum, tree)

    def max(self, tree: Tree) -> Tree:
        return self._all_reduce(lax.pmax, tree)

    def agree(self, values: list[Tree]) -> list[jax.Array]:
        """Whether each of `values` has the same bits on all workers, going by a checksum."""
        sums = jnp.stack(list(map(trees.checksum, values)))
        if not self.names:
            return [jnp.bool(True)] * len(values)
        pooled = self.pool(sums)
        return list((pooled == pooled[:1]).all(0))

    def gather(self, x: jax.Array) -> jax.Array:
        """Every worker's `x`, stacked in worker order."""
        self._count(x, self.size - 1)
        shape = x.shape
        for name in reversed(self.names):  # a vmap axis and a mesh axis cannot go together
            x = lax.all_gather(x, name)
        return x.reshape(self.size, *shape)

    def pool(self, tree: Tree) -> Tree:
        """`gather` by a sum, whose result `shard_map` knows to be the same everywhere."""
        is_own = jnp.arange(self.size) == self.index()

        def placed(x: jax.Array) -> jax.Array:
            return jnp.where(is_own.reshape(-1, *[1] * x.ndim), x[None], jnp.zeros((), x.dtype))

        return self.sum(jax.tree.map(placed, tree))

    def all_to_all(self, x: jax.Array) -> jax.Array:
        """Sends row i of `x` to worker i; row j of the result came from worker j."""
        self._count(x, (self.size - 1) / self.size)
        blocks = x.reshape(*self._sizes, *x.shape[1:])
        for axis, name in enumerate(self.names):
            blocks = lax.all_to_all(blocks, name, axis, axis)
        return blocks.reshape(x.shape)

    def _all_reduce(self, reduce: Callable[..., Tree], tree: Tree) -> Tree:
        self._count(tree, 2 * (self.size - 1) / self.size)
        # Among one worker XLA would still copy, and only a tracked axis needs the change of type.
        if self.size == 1 and not any(map(varying.is_tracked, self.names)):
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
        for name in filter(varying.is_tracked, self.names):  # other axes are not summed over
            suspects = trees.by_path(grads if params is None else params)
            replicated = [
                path for path, leaf in suspects.items() if name not in varying.axes_of(leaf)
            ]
            if not replicated and name not in varying.axes_of(grads):
                replicated = list(suspects)
            if replicated:
                raise ValueError(
                    f"Leaf {trees.spell(replicated[0])} is replicated over the axis {name!r}, so "
                    "under shard_map(check_vma=True) autodiff has already summed its gradient "
                    "over the workers. Give each worker its own parameters: stack them with "
                    f"in_specs=P({name!r}), or differentiate and update with "
                    f"jax.lax.pcast(params, {name!r}, to='varying')."
                )


def vmapped_among(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in jax.sharding.get_abstract_mesh().manual_axes)


def _psum(tree: Tree, names: tuple[str, ...]) -> Tree:
    """On CPU, jaxlib 0.10 sums along a vmap's axis 40 times slower than it multiplies by ones."""

    def add_up(leaf: jax.Array, name: str) -> jax.Array:
        if explicit:  # where jax 0.12 cannot lower a psum along a vmap's axis
            return lax.all_gather(leaf, name).sum(0, dtype=trees.dtype_of(leaf))
        if trees.dtype_of(leaf) not in (jnp.float32, jnp.float64):
            return lax.psum(leaf, name)
        stacked = lax.all_gather(leaf, name)
        return jnp.tensordot(jnp.ones(len(stacked), stacked.dtype), stacked, 1)

    explicit = jax.sharding.get_abstract_mesh().explicit_axes
    vmapped = vmapped_among(names) if explicit or jax.default_backend() == "cpu" else ()
    for name in vmapped:
        tree = jax.tree.map(functools.partial(add_up, name=name), tree)
    return lax.psum(tree, tuple(name for name in names if name not in vmapped))


def _pays_for_each_array(tree: Tree) -> bool:
    """Gloo takes its round trips once an array, so there one long array is faster than many."""
    mesh, leaves = jax.sharding.get_abstract_mesh(), jax.tree.leaves(tree)
    unsharded = all(name in mesh.manual_axes or size == 1 for name, size in mesh.shape.items())
    alike = len(leaves) > 1 and len({trees.dtype_of(leaf) for leaf in leaves}) == 1
    return alike and unsharded and jax.process_count() > 1 and jax.default_backend() == "cpu"
