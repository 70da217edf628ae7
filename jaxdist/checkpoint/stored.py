"""One checkpoint on disk: an Orbax folder of flat arrays, with a JSON manifest."""

import contextlib
import glob
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxdist.base.trees import Json, Tree
from jaxdist.checkpoint import checksums, leaves
from jaxdist.checkpoint.failures import Damage, blame, brief
from jaxdist.state import check_version, is_tag

if TYPE_CHECKING:
    from etils.epath import Path

FORMAT = 2
_ORBAX_FILES = {"_CHECKPOINT_METADATA", "commit_success.txt"}


def orbax() -> ModuleType:
    try:
        import orbax.checkpoint
    except ImportError:
        raise ImportError(
            "Checkpoints need Orbax, jaxdist's extra 'checkpoint': pip install orbax-checkpoint"
        ) from None
    return orbax.checkpoint


def write(path: "Path", items: Mapping[str, Tree], facts: Mapping[str, Json]) -> None:
    """The folder gets its name only once it is whole."""
    ocp, arrays = orbax(), {}
    manifest: Json = {"format": FORMAT, "items": {}, "checksums": {}, "facts": facts}
    for item, tree in items.items():
        named = leaves.by_name(tree, FORMAT)
        # Orbax refuses empty arrays, and the manifest says all there is to say of them.
        filled = {str(i): leaves.storable(x) for i, x in enumerate(named.values()) if np.size(x)}
        sums = checksums.of_arrays(list(filled.values()))
        manifest["items"][item] = [[name, *leaves.type_of(x)] for name, x in named.items()]
        manifest["checksums"][item] = dict(zip(filled, sums, strict=True))
        if filled:
            arrays[item] = ocp.args.PyTreeSave(filled)
    manifest = json.loads(json.dumps(manifest))
    described = ocp.args.JsonSave({**manifest, "checksum": checksums.of_manifest(manifest)})

    # Orbax finds the parts of its packed layout by a glob, which misreads a path like run[1].
    packed = not glob.has_magic(os.fspath(path))
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    handlers.add("manifest", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
    for item in arrays:
        handlers.add(item, ocp.args.PyTreeSave, ocp.PyTreeCheckpointHandler(use_ocdbt=packed))
    try:
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler(handler_registry=handlers)) as writer:
            writer.save(path, ocp.args.Composite(manifest=described, **arrays), force=True)
    except Exception as error:
        raise OSError(
            f"Could not write a checkpoint in {path.parent}; earlier ones are untouched. Check "
            f"that the disk has room and can be written to. ({brief(error)})"
        ) from error


class Stored:
    """A checkpoint, opened. `advice()` says what to do, should it prove to be damaged.

    Attributes:
        name: Starts a sentence about it.
        version: Its format.
        facts: What was saved beside its arrays.
    """

    def __init__(self, path: "Path", advice: Callable[[], str] = str) -> None:
        self._path, self._advice, self.name = path, advice, f"The checkpoint {path}"
        with self._reading():
            manifest = json.loads((path / "manifest" / "metadata").read_bytes())
            self.version: int = manifest["format"]
            sealed = "checksum" in manifest or 1 < self.version <= FORMAT
            if sealed and manifest["checksum"] != checksums.of_manifest(manifest):
                raise Damage("its manifest does not match its checksum")
        check_version(self.name, self.version, FORMAT)
        with self._reading():
            self.facts: Json = manifest["facts"]
            self._checksums = manifest.get("checksums")
            self._types = {
                item: {name: leaves.Type(tuple(shape), dtype) for name, shape, dtype in entries}
                for item, entries in manifest["items"].items()
            }

    def has(self, item: str) -> bool:
        return item in self._types

    def read(self, item: str, like: Tree) -> Tree:
        like = leaves.with_stored_bases(like, self._types.get(item, {}), self.version)
        wanted = leaves.by_name(like, self.version)
        self._check_fits(item, {name: leaves.type_of(leaf) for name, leaf in wanted.items()})
        places = {name: leaves.placement(name, leaf) for name, leaf in wanted.items()}
        arrays = self._arrays(
            item, {name: places[name] for name in wanted if np.size(wanted[name])}
        )
        for name in filter(is_tag, arrays):
            check_version(self.name, int(arrays[name].max()))
        values = [leaves.restored(arrays.get(name), x, places[name]) for name, x in wanted.items()]
        return jax.tree.unflatten(jax.tree.structure(like), values)

    def verify(self) -> None:
        """Reads every array, one at a time, and raises as `read` would."""
        for item, types in self._types.items():
            for name in (name for name in types if math.prod(types[name].shape)):
                self._arrays(item, {name: None})

    def delete(self) -> None:
        """Unless someone has put files of their own in it, or it is a link."""
        entries = {entry.name for entry in self._path.iterdir()}
        if entries <= {*self._types, "manifest", *_ORBAX_FILES} and not os.path.islink(self._path):
            for item in entries & set(self._types):  # after a kill, the manifest still marks it
                (self._path / item).rmtree()
            self._path.rmtree()

    def _check_fits(self, item: str, wanted: dict[str, leaves.Type]) -> None:
        saved = self._types.get(item, {})
        for name in sorted((*saved, *wanted), key=lambda name: not is_tag(name)):
            if saved.get(name) != wanted.get(name):
                raise ValueError(
                    f"{self.name} is of another model, method or worker count: leaf {name} is "
                    f"{saved.get(name, 'missing')} there, but {wanted.get(name, 'missing')} here. "
                    "Use the model and optimizer that wrote it, or another folder. To change the "
                    "worker count, restore with the saved one and call resize."
                )

    def _arrays(
        self, item: str, shardings: dict[str, jax.sharding.Sharding | None]
    ) -> dict[str, jax.Array | np.ndarray]:
        """The named arrays, checked. Those without a sharding come as NumPy's."""
        if not shardings:
            return {}
        ocp, places = orbax(), {name: str(i) for i, name in enumerate(self._types[item])}
        on_host = ocp.RestoreArgs(restore_type=np.ndarray)
        wanted = {
            places[name]: ocp.ArrayRestoreArgs(sharding=sharding) if sharding else on_host
            for name, sharding in shardings.items()
        }
        request = ocp.args.PyTreeRestore(
            dict.fromkeys(wanted, 0), restore_args=wanted, partial_restore=True
        )
        with self._reading(), ocp.Checkpointer(ocp.PyTreeCheckpointHandler()) as reader:
            found = reader.restore(self._path / item, request)
            arrays = {name: found[places[name]] for name in shardings}
            if self._checksums is not None:
                sums = checksums.of_arrays(list(arrays.values()))
                for name, checksum in zip(arrays, sums, strict=True):
                    if checksum != self._checksums[item][places[name]]:
                        raise Damage(f"leaf {name} does not match its checksum")
        return arrays

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error if isinstance(error, Damage) else blame(error, self._path)
            if isinstance(cause, Damage):
                raise ValueError(f"{self.name} is damaged. {self._advice()} ({cause})") from error
            cause.add_note(f"{self.name} could not be read, which does not mean it is damaged.")
            if cause is error:
                raise
            raise cause from None
