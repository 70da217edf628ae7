"""Writes the archives that are missing for the format of the jaxdist that it runs under.

    PYTHONPATH=tests:benchmarks tests/sandbox .venv/bin/python tests/compatibility/write_fixtures.py

It never rewrites one: each stands for what users of a release have on disk.
"""

import contextlib
import pathlib
import tempfile

import conftest  # noqa: F401 (the tests' devices and flags)
import network
from archives import SUFFIX, pack
from stored_cases import CASES, current_format
from stored_runs import FIXTURES


def write(case, archive):
    with tempfile.TemporaryDirectory() as scratch:
        stored = pathlib.Path(scratch)
        with network.local_ray(cpus=2) if case.needs_ray else contextlib.nullcontext():
            case.store(stored)
        for marker in stored.rglob("commit_success.txt"):
            marker.write_text("")  # it names the temporary folder
        for path in filter(pathlib.Path.is_file, stored.rglob("*")):
            assert scratch.encode() not in path.read_bytes(), f"{path} names its folder"
        pack(case, stored, archive)


if __name__ == "__main__":
    network.require_sandbox()
    for name, case in CASES.items():
        archive = FIXTURES / f"v{current_format(name)}" / f"{name}{SUFFIX}"
        if not archive.exists():
            write(case, archive)
            print("Wrote", archive.relative_to(FIXTURES), flush=True)
