"""Checkpoints on disk: numbered Orbax folders of flat arrays, each with a JSON manifest."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxdist import trees
from jaxdist.state import FORMAT_VERSION, check_version
from jaxdist.trees import Tree

_PREFIX = "jaxdist"
_TAG = re.compile(r"(tag/jaxdist:[^:/]*):[^/]*$")


def save(path: str | os.PathLike[str], tree: Tree) -> None:
    """Saves a tree of arrays, such as stacked parameters and optimizer state, in a folder.

    An earlier checkpoint there is removed only once the new one is whole. With several processes,
    all must call this, with a path that all can reach.

    Raises:
        OSError: If it could not be written, as on a full disk.
    """
    with Folder(path, keep=1) as folder:
        folder.write(max(folder.steps(), default=0) + 1, {"state": tree}, {})


def restore(path: str | os.PathLike[str], like: Tree) -> Tree:
    """Returns the tree that was saved at `path`. Nothing is unpickled.

    Args:
        path: The folder given to `save`.
        like: A tree with the saved shapes and dtypes, worker count included. Its containers and
            shardings are used, and its values are not.

    Raises:
        FileNotFoundError: If there is no checkpoint.
        ValueError: If it is damaged, of a newer format, or of another model or method.
    """
    with Folder(path, keep=None) as folder:
        if not (steps := folder.steps()):
            raise FileNotFoundError(
                f"There is no checkpoint in {path}. Pass the path given to save."
            )
        return folder.open(max(steps)).read("state", like)


def _orbax() -> Any:
    try:
        import orbax.checkpoint
    except ImportError:
        raise ImportError(
            "Checkpoints need Orbax, jaxdist's extra 'checkpoint': pip install orbax-checkpoint"
        ) from None
    return orbax.checkpoint


class Folder:
    """A series of checkpoints, of which the latest `keep` stay. With None it is only read."""

    def __init__(self, path: str | os.PathLike[str], keep: int | None) -> None:
        ocp, path = _orbax(), os.fspath(path)
        self.path = path if "://" in path else os.path.abspath(path)
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep,
            step_prefix=_PREFIX,
            create=keep is not None,
            cleanup_tmp_directories=keep is not None,
            enable_async_checkpointing=False,
        )
        self.manager = ocp.CheckpointManager(self.path, options=options)

    def __enter__(self) -> "Folder":
        return self

    def __exit__(self, *exception: object) -> None:
        self.manager.close()

    def steps(self) -> list[int]:
        return sorted(self.manager.all_steps())

    def write(self, step: int, items: dict[str, Tree], facts: dict[str, Any]) -> None:
        ocp, arrays, manifest = _orbax(), {}, {}
        for item, tree in items.items():
            leaves = _named_leaves(tree)
            manifest[item] = [[name, *_type_of(leaf)] for name, leaf in leaves]
            # Orbax refuses empty arrays, and the manifest says all there is to say of them.
            if stored := {str(i): _plain(x) for i, (_, x) in enumerate(leaves) if np.size(x)}:
                arrays[item] = ocp.args.PyTreeSave(stored)
        described = ocp.args.JsonSave({"format": FORMAT_VERSION, "items": manifest, "facts": facts})
        try:
            self.manager.save(
                step, args=ocp.args.Composite(manifest=described, **arrays), force=True
            )
        except Exception as error:
            raise OSError(
                f"Could not write a checkpoint in {self.path}; earlier ones are untouched. Check "
                f"that the disk has room and can be written to. ({_brief(error)})"
            ) from error

    def open(self, step: int) -> "Stored":
        return Stored(self, step)


class Stored:
    """One checkpoint. `facts` is what was saved beside its arrays."""

    def __init__(self, folder: Folder, step: int) -> None:
        self._manager, self._step = folder.manager, step
        self.name = f"The checkpoint {folder.path}/{_PREFIX}_{step}"
        with self._reading():
            manifest = self._restore("manifest", _orbax().args.JsonRestore())
            version = manifest["format"]
        check_version(self.name, version)
        self.facts, self._items = manifest["facts"], manifest["items"]

    def has(self, item: str) -> bool:
        return item in self._items

    def read(self, item: str, like: Tree) -> Tree:
        ocp, leaves = _orbax(), _named_leaves(like)
        places = self._match(item, leaves)
        wanted = {}
        for (_, leaf), place in zip(leaves, places, strict=True):
            if np.size(leaf):
                sharding = getattr(leaf, "sharding", None)
                on_host = ocp.RestoreArgs(restore_type=np.ndarray)
                wanted[place] = ocp.ArrayRestoreArgs(sharding=sharding) if sharding else on_host
        with self._reading():
            request = ocp.args.PyTreeRestore(dict.fromkeys(wanted, 0), restore_args=wanted)
            arrays = self._restore(item, request) if wanted else {}

        values = []
        for (name, leaf), place in zip(leaves, places, strict=True):
            value = arrays.get(place)
            if value is None:
                value = np.zeros(np.shape(leaf), trees.dtype_of(leaf))
                value = (
                    jax.device_put(value, leaf.sharding) if isinstance(leaf, jax.Array) else value
                )
            elif trees.is_key(leaf):
                value = jax.random.wrap_key_data(value, dtype=leaf.dtype)
            elif re.search("tag/jaxdist:[^/]*$", name):
                check_version(self.name, int(value.max()))
            values.append(value)
        return jax.tree.unflatten(jax.tree.structure(like), values)

    def _match(self, item: str, leaves: list[tuple[str, Any]]) -> list[str]:
        """Where each leaf is stored, if the checkpoint has exactly these."""
        saved = {name: (tuple(shape), dtype) for name, shape, dtype in self._items.get(item, ())}
        wanted = {name: _type_of(leaf) for name, leaf in leaves}
        for name in sorted((*saved, *wanted), key=lambda name: "tag/jaxdist:" not in name):
            if saved.get(name) != wanted.get(name):
                raise ValueError(
                    f"{self.name} is of another model, method or worker count: leaf {name} is "
                    f"{saved.get(name, 'missing')} there, but {wanted.get(name, 'missing')} here. "
                    "Use the model and optimizer that wrote it, or another folder. To change the "
                    "worker count, restore with the saved one and call resize."
                )
        places = {name: str(place) for place, name in enumerate(saved)}
        return [places[name] for name in wanted]

    def _restore(self, item: str, request: Any) -> Any:
        return self._manager.restore(self._step, args=_orbax().args.Composite(**{item: request}))[
            item
        ]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ValueError(
                f"{self.name} is damaged or incomplete. Delete that folder to fall back on an "
                f"earlier checkpoint, if there is one. ({_brief(error)})"
            ) from error


def _named_leaves(tree: Tree) -> list[tuple[str, Any]]:
    """Axis names are left out of a state's tag, so that it opens under any."""
    leaves = [(trees.spell(trees.plain_path(p)), x) for p, x in jax.tree.leaves_with_path(tree)]
    for name, leaf in leaves:
        if (
            not (hasattr(leaf, "dtype") or isinstance(leaf, int | float))
            or trees.dtype_of(leaf) == "O"
        ):
            raise TypeError(
                f"Leaf {name} is a {type(leaf).__name__}. Save only arrays and numbers."
            )
    if len({name for name, _ in leaves}) < len(leaves):
        raise ValueError("Two leaves have the same path when joined by '/'. Rename one of them.")
    return [(_TAG.sub(r"\1", name), leaf) for name, leaf in leaves]


def _type_of(leaf: Any) -> tuple[tuple[int, ...], str]:
    return tuple(np.shape(leaf)), str(trees.dtype_of(leaf))


def _plain(leaf: Any) -> Any:
    if trees.is_key(leaf):
        leaf = jax.random.key_data(leaf)
    # With several processes, Orbax takes process 0's NumPy arrays but refuses its JAX ones.
    if isinstance(leaf, jax.Array) and (jax.process_count() == 1 or not leaf.is_fully_addressable):
        return leaf
    return np.asarray(leaf, trees.dtype_of(leaf))


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"
