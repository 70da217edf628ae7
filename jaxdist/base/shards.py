"""Finding out, while tracing, how one worker's model lies on that worker's devices."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxdist.base import collectives, meshes, varying
from jaxdist.base.trees import Leaf, Path, Tree

# Types say nothing of Auto axes, so whoever has seen the arrays passes this down.
Hints: TypeAlias = Mapping[tuple[Path, tuple[int, ...]], P]

_hints: contextvars.ContextVar[Hints] = contextvars.ContextVar("hints")


@contextlib.contextmanager
def hinted(hints: Hints) -> Iterator[None]:
    token = _hints.set(hints)
    try:
        yield
    finally:
        _hints.reset(token)


def look_up(hints: Hints, path: Path, shape: tuple[int, ...]) -> P | None:
    """The spec of the array most like this one. A wrong guess costs a resharding, and no more."""

    def likeness(known: tuple[Path, tuple[int, ...]]) -> tuple[int, bool]:
        names = zip(reversed(known[0]), reversed(path), strict=False)
        shared = next((n for n, (a, b) in enumerate(names) if a != b), len(path))
        return shared, known[1] == shape

    # A fragment may have only some of a leaf's rows.
    alike = [k for k in hints if len(k[1]) == len(shape) and k[1][1:] == shape[1:]]
    return hints[max(alike, key=likeness)] if alike else None


class Spread(NamedTuple):
    """The devices that one worker has.

    Attributes:
        axes: The mesh axes that its model may be sharded over.
        by_hand: Whether the user's `shard_map` is manual over those, so that leaves are shards.
        twins: The axes of nested workers that hold equal parameters.
    """

    mesh: AbstractMesh
    axes: tuple[str, ...]
    by_hand: bool
    twins: tuple[str, ...]

    def spec(self, path: Path, leaf: Leaf) -> P:
        shape, auto = np.shape(leaf), tuple(a for a in self.axes if a in self.mesh.auto_axes)
        if self.by_hand:
            return P(tuple(axis for axis in self.axes if axis in varying.axes_of(leaf)))
        known = look_up(_hints.get({}), path, shape) if auto else meshes.typed_spec(leaf)
        if known is not None:
            return meshes.fitted(meshes.only(known, self.axes), shape, self.mesh)
        # However it really lies, the link then carries each entry once.
        count = math.prod(self.mesh.shape[axis] for axis in self.axes)
        even = [i for i, length in enumerate(shape) if length % count == 0]
        return P(*[None] * max(even, key=shape.__getitem__), self.axes) if even else P()


def spread_of(
    params: Tree, counter: jax.Array, own: tuple[str, ...], twins: tuple[str, ...]
) -> Spread:
    """`own` are the axes that workers lie along, and `counter` is a scalar of a worker's state."""
    mesh, own = meshes.traced_mesh(params), collectives.real_names(own)
    twins = tuple(axis for axis in collectives.real_names(twins) if axis not in own)
    free = [axis for axis, size in mesh.shape.items() if size > 1 and axis not in own + twins]
    # Along a model's axis its parameters differ, and the worker's counters do not.
    manual = varying.axes_of(params) - varying.axes_of(counter)
    if axes := tuple(axis for axis in free if axis in manual):
        return Spread(mesh, axes, True, twins)
    axes = tuple(
        axis for axis in free if axis not in mesh.manual_axes and not collectives.is_bound(axis)
    )
    if not set(own) & set(mesh.axis_names):  # then a vmap may have put workers along any of them
        typed = {
            a for leaf in jax.tree.leaves(params) for a in meshes.axes_in(meshes.typed_spec(leaf))
        }
        axes = tuple(axis for axis in axes if axis in typed)
    return Spread(mesh, axes, False, twins)
