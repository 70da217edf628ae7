"""Which devices and mesh axes belong to which worker."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import collectives, meshes, trees
from jaxdist.base.collectives import DEFAULT_AXIS
from jaxdist.base.trees import Path, Tree

LOCAL_AXIS = "workers_on_a_device"


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """`size` workers along the `worker_axes` of `mesh`, with `per_device` of them to a device.

    Attributes:
        real_axes: All the axes that workers lie along, a vmap's included.
        aliases: The names that stand for those.
        homes: Each worker's devices.
        explicit: The model axes that were Explicit in the mesh given.
        seen: How `replicate` has sharded leaves, for a step whose arguments are only traced.
    """

    size: int
    per_device: int
    mesh: Mesh
    worker_axes: tuple[str, ...]
    real_axes: tuple[str, ...]
    aliases: dict[str, tuple[str, ...]]
    homes: np.ndarray
    explicit: tuple[str, ...]
    seen: dict[tuple[Path, tuple[int, ...]], P] = dataclasses.field(default_factory=dict)

    @property
    def model_axes(self) -> tuple[str, ...]:
        return tuple(name for name in self.mesh.axis_names if name not in self.worker_axes)

    def stacked(self, spec: P) -> NamedSharding:
        return NamedSharding(self.mesh, P(self.worker_axes, *spec))

    def for_caller(self, stacked: Tree) -> Tree:
        """Under a `set_mesh` of another form of the mesh, arrays must be on that to be of use."""
        context = meshes.context_mesh()
        if context is None or not np.array_equal(context.devices, self.mesh.devices):
            return stacked
        return stacked if context == self.mesh else meshes.rehomed(stacked, context)

    def check_stacked(self, tree: Tree) -> None:
        for path, leaf in trees.by_path(tree).items():
            if np.shape(leaf)[:1] != (self.size,):
                raise ValueError(
                    f"Leaf {trees.spell(path)} has shape {np.shape(leaf)}, with no leading axis of "
                    f"{self.size} workers. Pass state through workers.replicate, and batches "
                    "through workers.shard."
                )


def lay_out(count: int | None, mesh: Mesh | None, mesh_axis: str | tuple[str, ...]) -> Layout:
    given = collectives.axis_names(mesh_axis)
    if mesh is None and len(given) == 1:
        mesh = Mesh(first_devices(count), given)
    if mesh is None or not given or not set(given) <= set(mesh.axis_names):
        raise ValueError(
            f"mesh_axis={mesh_axis!r} must name axes of the mesh, which has "
            f"{mesh.axis_names if mesh else 'not been given'}."
        )
    slots = math.prod(mesh.shape[axis] for axis in given)
    size = count or slots
    if size % slots or (size > slots and len(given) > 1):
        choices = f"{slots}" if len(given) > 1 else f"a multiple of {slots}"
        raise ValueError(
            f"{size} workers cannot be spread evenly over {slots} devices along {mesh_axis!r}. "
            f"Pass {choices}, or a mesh of fewer devices."
        )

    worker_axes = real = given
    if size > slots:
        # Under its own name, the mesh axis would let user code reduce over a part unawares.
        worker_axes = (f"{given[0]}_across_devices",)
        real = (*worker_axes, LOCAL_AXIS)
    renamed = dict(zip(given, worker_axes, strict=True))
    names = tuple(str(renamed.get(name, name)) for name in mesh.axis_names)
    aliases = {given[0]: real} if len(given) == 1 else {}
    if DEFAULT_AXIS not in given:
        aliases[DEFAULT_AXIS] = real
    axes = [mesh.axis_names.index(axis) for axis in given]
    homes = np.moveaxis(mesh.devices, axes, range(len(axes))).reshape(slots, -1)
    auto = Mesh(mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))
    explicit = tuple(axis for axis in mesh.explicit_axes if axis not in given)
    homes = homes.repeat(size // slots, 0)
    return Layout(size, size // slots, auto, worker_axes, real, aliases, homes, explicit)


def first_devices(count: int | None) -> np.ndarray:
    """Up to `count` devices, the same number from each process."""
    hosts = jax.process_count()
    if count is not None and count % hosts:
        raise ValueError(
            f"{count} workers do not divide between {hosts} processes. Pass a multiple."
        )
    of_host = ([d for d in jax.devices() if d.process_index == host] for host in range(hosts))
    return np.concatenate([own[: count and count // hosts] for own in of_host])
