"""Telling a checkpoint that is damaged from one that could not be reached."""

import errno
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax

if TYPE_CHECKING:
    from etils.epath import Path

# TensorStore raises ValueError for everything, with the system's number or a status in the text.
_SYSTEM_ERROR = re.compile(r"os_error_code='(\d+)'")
_STATUS = re.compile(
    r"\b(ABORTED|CANCELLED|DEADLINE_EXCEEDED|PERMISSION_DENIED|RESOURCE_EXHAUSTED|UNAUTHENTICATED"
    r"|UNAVAILABLE): "
)


class Damage(Exception):
    """What is stored is not what was written."""


def blame(error: Exception, folder: "Path") -> BaseException:
    """What made a read of `folder` raise `error`: the machine if there is any sign of it."""
    for cause in _causes(error):
        if isinstance(cause, MemoryError | jax.errors.JaxRuntimeError):
            return cause
        if isinstance(cause, OSError) and not isinstance(cause, FileNotFoundError):
            return cause
        if (found := _SYSTEM_ERROR.search(str(cause))) and int(found[1]) != errno.ENOENT:
            return OSError(int(found[1]), os.strerror(int(found[1])), os.fspath(folder))
        if _STATUS.search(str(cause)):
            return OSError(f"Could not read {folder}. ({brief(cause)})")
    try:
        _open_everything(folder)  # Orbax takes a file that it may not read for one that is missing
    except OSError as cause:
        return cause
    return Damage(brief(error))


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:300]}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        for member in getattr(error, "exceptions", ()):
            yield from _causes(member)
        error = error.__cause__


def _open_everything(folder: "Path") -> None:
    for entry in folder.iterdir():
        if entry.is_dir():
            _open_everything(entry)
        else:
            with entry.open("rb") as file:
                file.read(1)
