"""The numbered checkpoints in a folder, which may hold anything else besides."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax

from jaxdist.base.trees import Json, Tree
from jaxdist.checkpoint import stored
from jaxdist.checkpoint.stored import Stored

if TYPE_CHECKING:
    from etils.epath import Path

OF_FIT, OF_SAVE = "jaxdist", "jaxdist_saved"
_UNFINISHED = ".orbax-checkpoint-tmp"


class Series:
    """The checkpoints called `<prefix>_<number>` in `folder`."""

    def __init__(self, folder: str | os.PathLike[str], prefix: str) -> None:
        self._is_finished = stored.orbax().utils.is_checkpoint_finalized
        from etils import epath  # it comes with Orbax

        folder = os.fspath(folder)
        self.folder = epath.Path(folder if "://" in folder else os.path.abspath(folder))
        self._prefix = prefix

    def create(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)

    def numbers(self) -> list[int]:
        return sorted(number for number, path in self._named("") if self._is_finished(path))

    def open(self, number: int) -> Stored:
        return Stored(self._path(number), functools.partial(self._advice, number))

    def write(
        self, number: int, items: Mapping[str, Tree], facts: Mapping[str, Json], *, keep: int
    ) -> None:
        """Once it is whole, deletes those before it but for the latest `keep` - 1."""
        if jax.process_index() == 0:
            for _, left_by_a_kill in self._named(_UNFINISHED):
                left_by_a_kill.rmtree()
        stored.write(self._path(number), items, facts)
        if jax.process_index() == 0:
            earlier = []
            for other in (other for other in self.numbers() if other < number):
                with contextlib.suppress(ValueError, OSError):  # then it may not be ours
                    earlier.append(Stored(self._path(other)))
            for old in earlier[: max(0, len(earlier) + 1 - keep)]:
                old.delete()

    def _path(self, number: int) -> "Path":
        return self.folder / f"{self._prefix}_{number}"

    def _named(self, suffix: str) -> list[tuple[int, "Path"]]:
        try:
            entries = list(self.folder.iterdir())
        except FileNotFoundError:
            return []
        name = re.compile(rf"{self._prefix}_(0|[1-9][0-9]*){re.escape(suffix)}")
        return [(int(m[1]), e) for e in entries if (m := name.fullmatch(e.name)) and e.is_dir()]

    def _advice(self, damaged: int) -> str:
        numbers = self.numbers()
        for number in reversed([number for number in numbers if number != damaged]):
            name = self._path(number).name
            which = f"The one {'before' if number < damaged else 'after'} it, {name},"
            try:
                (other := Stored(self._path(number))).verify()
            except ValueError:
                continue
            except OSError as error:
                return f"{which} could not be read: {error}."
            whole = (
                f"{which} is whole{'' if other.version > 1 else ', as far as format 1 can tell'}."
            )
            if number > damaged:
                return f"{whole} A call with more steps resumes from there."
            later = " and ".join(self._path(n).name for n in numbers if n > number)
            return f"{whole} Delete {later}, or move it away, and the same call resumes from there."
        return "No whole one comes before it. Put back a copy, or start again in another folder."
