"""Where an island's arrays lie, and moving them between there and the host."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, Sharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import meshes, trees
from jaxdist.base.trees import Leaf, Tree


@dataclasses.dataclass(frozen=True)
class Site:
    """A mesh of Auto axes, or else one device.

    Arrays are committed to one device only if the user's are, or their step would compile again.
    """

    device: jax.Device
    mesh: Mesh | None = None
    committed: bool = True

    @classmethod
    def of(cls, leaves: Sequence[Leaf]) -> "Site":
        """That of the leaf with the most devices."""
        arrays = [x for x in leaves if isinstance(x, jax.Array)]
        shardings = [s for x in leaves if (s := getattr(x, "sharding", None))]
        if not shardings:
            return cls(next(iter(jax.device_put(0).devices())), committed=False)
        widest = max(shardings, key=lambda s: (s.num_devices, isinstance(s, NamedSharding)))
        device = min(widest.addressable_devices, key=lambda device: device.id)
        if widest.num_devices == 1:
            return cls(device, committed=any(x.committed for x in arrays))
        if isinstance(widest, NamedSharding) and isinstance(widest.mesh, Mesh):
            return cls(device, meshes.as_auto(widest.mesh))
        return cls(device, Mesh(sorted(widest.device_set, key=lambda d: d.id), ("island",)))

    @property
    def processes(self) -> int:
        return len({device.process_index for device in self.mesh.devices.flat}) if self.mesh else 1

    def on_cpu(self) -> "Site":
        """One CPU device for each process, which holds what that process's devices hold here."""
        cpus = {device.process_index: device for device in reversed(jax.devices("cpu"))}
        if self.mesh is None or self.processes == 1:
            return Site(cpus[self.device.process_index])
        corners = tuple(slice(None, None, size) for size in self.mesh.local_mesh.axis_sizes)
        grid = np.vectorize(lambda d: cpus[d.process_index], [object])(self.mesh.devices[corners])
        return Site(cpus[self.device.process_index], Mesh(grid, self.mesh.axis_names))

    def spec_of(self, leaf: Leaf) -> P:
        """How to shard a user's leaf here: as it is, unless it lies on another mesh."""
        now = getattr(leaf, "sharding", None)
        if self.mesh is None or now is None or now.is_fully_replicated:
            return P()
        if isinstance(now, NamedSharding) and meshes.as_auto(cast(Mesh, now.mesh)) == self.mesh:
            return meshes.only(now.spec, self._axes())
        return self.spread(P(), leaf.shape)

    def spread(self, spec: P, shape: tuple[int, ...]) -> P:
        """`spec`, with the axes that it leaves out on the first dimension that they divide."""
        assert self.mesh is not None
        entries = [jax.tree.leaves(entry) for entry in meshes.fitted(spec, shape, self.mesh)]
        spare = [axis for axis in self._axes() if axis not in meshes.axes_in(spec)]
        for entry, length in zip(entries, shape, strict=True):
            if length % math.prod(self.mesh.shape[axis] for axis in entry + spare) == 0:
                entry += spare
                break
        return P(*(tuple(entry) or None for entry in entries))

    def describe(self, leaf: Leaf, spec: P) -> jax.ShapeDtypeStruct:
        """`leaf`, as it would lie here."""
        sharding: Sharding = jax.sharding.make_single_device_sharding(self.device)
        if self.mesh:
            sharding = NamedSharding(self.mesh, meshes.fitted(spec, leaf.shape, self.mesh))
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with meshes.no_context(), jax.default_device(self.device):
            yield

    def jit(self, fn: Callable[..., Tree], like: Tree, **options: Tree) -> Callable[..., Tree]:
        """`fn`, run here. Its results are sharded `like` these; None leaves that open."""
        if self.mesh:
            options["out_shardings"] = jax.tree.map(lambda leaf: leaf.sharding, like)
        return self.scope()(jax.jit(fn, **options))

    def put(self, tree: Tree, like: Tree) -> Tree:
        """`tree`, which may be on the host or at another site, placed `like` that."""

        def move(leaf: Leaf, sharding: Sharding) -> jax.Array:
            now = getattr(leaf, "sharding", None)
            if now == sharding:
                return leaf
            if now is None and not self.committed:
                return jax.device_put(leaf)
            if self.processes == 1 or (now and now.device_set == sharding.device_set):
                return jax.device_put(leaf, sharding)
            if trees.is_key(leaf):
                data = move(jax.random.key_data(leaf), sharding)
                return jax.random.wrap_key_data(data, dtype=leaf.dtype)
            return jax.make_array_from_callback(np.shape(leaf), sharding, lambda i: _block(leaf, i))

        with self.scope():
            return jax.tree.map(lambda leaf, other: move(leaf, other.sharding), tree, like)

    def receive(self, array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        """`put` from another site. Only what has been on the host can be uncommitted."""
        return self.put(array if self.committed else np.asarray(array), like)

    def from_host(self, held: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
        """The inverse of `to_host`."""
        if self.processes == 1:
            return self.put(held, like)
        spans = _spans(like)
        return jax.make_array_from_callback(
            like.shape, like.sharding, lambda index: held[spans.index(_span(index, like.shape))]
        )

    def from_hosts(self, rows: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
        """What `to_host` gave on each island, stacked, as an array with that leading axis."""
        spec = P(None, *like.sharding.spec) if self.mesh else P()
        stacked = self.describe(jax.ShapeDtypeStruct((len(rows), *like.shape), like.dtype), spec)
        return self.from_host(rows if self.processes == 1 else rows.swapaxes(0, 1), stacked)

    def _axes(self) -> tuple[str, ...]:
        return tuple(a for a, size in self.mesh.shape.items() if size > 1) if self.mesh else ()


def to_host(array: jax.Array) -> np.ndarray:
    """The whole array if this process has it, and otherwise its distinct shards, stacked."""
    if array.is_fully_addressable:
        return np.asarray(array)
    held = {_span(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    return np.stack([np.asarray(held[span]) for span in _spans(array)])


def bytes_held(like: jax.ShapeDtypeStruct) -> int:
    """The size of what `to_host` gives."""
    sizes = (math.prod(end - start for start, end in span) for span in _spans(like))
    return sum(sizes) * like.dtype.itemsize


def _span(index: Tree, shape: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def _spans(like: Leaf) -> list[tuple[tuple[int, int], ...]]:
    indices = like.sharding.addressable_devices_indices_map(like.shape).values()
    return sorted({_span(index, like.shape) for index in indices})


def _block(leaf: Leaf, index: Tree) -> np.ndarray:
    """`leaf[index]`, from the shards of this process."""
    if getattr(leaf, "is_fully_addressable", True):
        return np.asarray(leaf, jax.numpy.result_type(leaf))[index]
    wanted, filled = _span(index, leaf.shape), 0
    block = np.empty([end - start for start, end in wanted], leaf.dtype)
    for span, shard in zip(_spans(leaf), to_host(leaf), strict=True):
        common = [(max(a, c), min(b, d)) for (a, b), (c, d) in zip(span, wanted, strict=True)]
        if all(start < end for start, end in common):
            part = shard[_within(common, span)]
            block[_within(common, wanted)], filled = part, filled + part.size
    if filled != block.size:
        raise ValueError(
            f"A leaf that is sharded by {leaf.sharding.spec} leaves each process with scattered "
            "rows, which cannot be offloaded. In its spec, name the axis across processes first."
        )
    return block


def _within(inner: Sequence[tuple[int, int]], outer: Sequence[tuple[int, int]]) -> Tree:
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(inner, outer, strict=True))
