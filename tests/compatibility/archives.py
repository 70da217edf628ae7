"""A fixture is one archive: what a release stored, and the result that it then resumed to."""

import json
import pathlib
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

SUFFIX = ".tar.xz"


class Case(NamedTuple):
    """`store` fills a folder. `resume` carries on from one, and returns a tree of numbers."""

    store: Callable[[pathlib.Path], object]
    resume: Callable[[pathlib.Path], object]
    needs_ray: bool = False


def result_of(case, folder):
    """What `case` resumes to, as JSON can hold it."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(leaf).tolist()
        for path, leaf in jax.tree.leaves_with_path(case.resume(folder))
    }


def pack(case, stored, archive):
    """Archives the folder `stored`, with what the running jaxdist resumes to from it."""
    with tempfile.TemporaryDirectory() as scratch:
        # Resuming writes new checkpoints and deletes old ones, so it gets a copy.
        result = result_of(case, shutil.copytree(stored, pathlib.Path(scratch, "stored")))
        expected = pathlib.Path(scratch, "expected.json")
        expected.write_text(json.dumps(result, allow_nan=False))
        archive.parent.mkdir(exist_ok=True)
        with tarfile.open(archive, "x:xz") as tar:
            tar.add(stored, "stored", filter=_anonymous)
            tar.add(expected, expected.name, filter=_anonymous)


def unpack(archive, folder):
    """Returns the stored folder and the recorded result."""
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)  # new in Python 3.11.4
        tar.extractall(folder)
    return folder / "stored", json.loads((folder / "expected.json").read_text())


def _anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    member.mode = 0o755 if member.isdir() else 0o644
    return member
