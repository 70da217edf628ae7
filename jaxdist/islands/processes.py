"""The link between the processes of a `jax.distributed` run."""

import functools
import itertools
import json
import warnings
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import arguments, trees
from jaxdist.base.trees import Json, Tree
from jaxdist.islands.courier import Courier
from jaxdist.islands.link import Channel, Link
from jaxdist.islands.meeting import left_early
from jaxdist.islands.sites import Site

_NOTE_BYTES = _ALIGNMENT = 64
_BROADCAST_BYTES = 2**24
# Collectives are matched by their order, so all of a process's islands share one queue.
_COURIER = Courier()


class Processes(Link):
    """Links the processes of the `jax.distributed` that you have initialised, in lockstep.

    Messages cross on the CPU backend, beside the step, so `JAX_PLATFORMS` must include `cpu` if it
    is set. A process exchanges only the shards that it holds, with its counterparts.

    Args:
        islands: Makes this many equal groups of consecutive processes the islands. By default each
            process is one.

    Attributes:
        devices: This island's devices, to build its mesh from.
        index: This island's number, for use before `join`, as to find its checkpoint.
        processes: The numbers of this island's processes.

    Examples:
        >>> import jax, jaxdist
        >>> link = jaxdist.links.Processes(islands=1)
        >>> link.index, link.devices == jax.devices()
        (0, True)
    """

    lockstep = True

    def __init__(self, islands: int | None = None) -> None:
        count = jax.process_count()
        if islands is None and not jax.distributed.is_initialized():
            warnings.warn(
                "jax.distributed is not initialised, so this process is the only island. Call "
                "jax.distributed.initialize first, or pass islands=1 to train alone.",
                stacklevel=2,
            )
        islands = count if islands is None else arguments.whole_number("islands", islands)
        if count % islands:
            raise ValueError(
                f"islands={islands} does not divide the {count} process(es) of this run. Pass a "
                "number that does, after jax.distributed.initialize."
            )
        size = count // islands
        self.index, place = divmod(jax.process_index(), size)
        self.processes = list(range(self.index * size, (self.index + 1) * size))
        self.devices = [d for d in jax.devices() if d.process_index in self.processes]
        try:
            cpus = {device.process_index: device for device in reversed(jax.devices("cpu"))}
        except RuntimeError as error:
            raise RuntimeError(
                "Islands exchange on JAX's CPU backend, which is switched off. Add cpu to "
                "JAX_PLATFORMS, as in JAX_PLATFORMS=cuda,cpu."
            ) from error
        self._counterparts = [cpus[process] for process in range(place, count, size)]

    def channel(self) -> Channel:
        return _Collectives(self._counterparts, self.index)

    def check(self, params: Tree, site: Site) -> None:
        for path, leaf in trees.by_path(params).items():
            devices: Tree = leaf.sharding.device_set if isinstance(leaf, jax.Array) else ()
            if foreign := sorted({d.process_index for d in devices} - set(self.processes)):
                raise ValueError(
                    f"Leaf {trees.spell(path)} lies on devices of process {foreign[0]}, which "
                    "belongs to another island. Build the mesh from link.devices."
                )
        if site.processes != len(self.processes):
            raise ValueError(
                f"This island has {len(self.processes)} processes, but its parameters lie on "
                f"{site.processes}. Put them on a mesh of all of link.devices."
            )


class _Collectives:
    """A `Channel` of Gloo collectives, on one CPU device a process.

    XLA runs those beside other programs. With several, they would queue with the step's own.
    """

    def __init__(self, devices: list[jax.Device], rank: int) -> None:
        self.courier, self.rank, self._devices = _COURIER, rank, devices
        self._mesh, self._is_open = Mesh(devices, ("islands",)), False

    def enter(self) -> None:
        if len(self._devices) > 1:
            # Gloo gives up for good if it cannot connect within 30 s. This waits for any time.
            with type(multihost_utils.live_devices)()(self._devices) as alive:
                if dead := [rank for rank, d in enumerate(self._devices) if d not in alive]:
                    raise left_early(dead[0])
        self._is_open = True

    def tell(self, note: Json) -> list[Json]:
        text = np.frombuffer(json.dumps(note).encode(), np.uint8)
        length = np.array([len(text)], np.uint32)
        lengths, texts = self.gather([length, np.resize(text, _NOTE_BYTES)])
        if lengths.max() > _NOTE_BYTES:
            (texts,) = self.gather([np.resize(text, lengths.max())])
        notes = [json.loads(row[:n].tobytes()) for row, (n,) in zip(texts, lengths, strict=True)]
        if None in notes:
            self._is_open = False
            raise left_early(notes.index(None))
        return notes

    def gather(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        own = _joined(arrays)
        if len(self._devices) == 1 or not own.size:
            return _parted(np.tile(own, (len(self._devices), 1)), arrays)
        return _parted(self._run(_all_gather, own), arrays)

    def prepare(self, arrays: Sequence[np.ndarray]) -> None:
        if len(self._devices) > 1 and (size := sum(x.nbytes for x in arrays)):
            _compiled(_all_gather, self._mesh, size)

    def broadcast(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        raw = _joined(arrays)
        for part in np.split(raw, range(_BROADCAST_BYTES, len(raw), _BROADCAST_BYTES)):
            part[:] = self._run(_first, part)[0]
        return _parted(raw, arrays)

    def awaited(self) -> list[int]:
        return [rank for rank in range(len(self._devices)) if rank != self.rank]

    def leave(self) -> None:
        self.courier.submit(lambda: self._is_open and self.tell(None))

    def _run(self, collective: Callable[[jax.Array], jax.Array], own: np.ndarray) -> np.ndarray:
        sharding = NamedSharding(self._mesh, P("islands"))
        rows = jax.make_array_from_process_local_data(sharding, own[None])
        try:
            return np.asarray(_compiled(collective, self._mesh, len(own))(rows).addressable_data(0))
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # by where it comes to light
            self._is_open = False
            raise ConnectionError(
                f"The link to island {' or '.join(map(str, self.awaited()))} has broken, as when "
                "its process dies. Start all again from their checkpoints."
            ) from error


@functools.cache
def _compiled(collective: Callable[[jax.Array], jax.Array], mesh: Mesh, size: int) -> Tree:
    specs: Tree = {"in_specs": P("islands"), "out_specs": P("islands"), "check_vma": False}
    rows = jax.ShapeDtypeStruct((mesh.size, size), "u1", sharding=NamedSharding(mesh, P("islands")))
    return jax.jit(jax.shard_map(collective, mesh=mesh, **specs)).lower(rows).compile()


def _all_gather(row: jax.Array) -> jax.Array:
    return jax.lax.all_gather(row, "islands", tiled=True)


def _first(row: jax.Array) -> jax.Array:
    return jax.lax.psum(row * (jax.lax.axis_index("islands") == 0), "islands")


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Aligned, so that XLA uses it as it is. A copy would queue behind the steps of a CPU."""
    flat = [np.ascontiguousarray(x).reshape(-1).view(np.uint8) for x in arrays]
    room = np.empty(sum(map(len, flat)) + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return np.concatenate([room[:0], *flat], out=room[start : start + len(room) - _ALIGNMENT])


def _parted(raw: np.ndarray, like: Sequence[np.ndarray]) -> list[np.ndarray]:
    ends = itertools.accumulate(x.nbytes for x in like)
    return [
        raw[..., end - x.nbytes : end].view(x.dtype).reshape(*raw.shape[:-1], *x.shape)
        for x, end in zip(like, ends, strict=True)
    ]
