"""Saving and restoring one tree of arrays."""

import os

from jaxdist.base.trees import Tree
from jaxdist.checkpoint.series import OF_FIT, OF_SAVE, Series


def save(path: str | os.PathLike[str], tree: Tree) -> None:
    """Saves a tree of arrays, such as stacked parameters and optimizer state, in a folder.

    What `save` put there before is removed once the new checkpoint is whole, and nothing else is.
    With several processes, all must call this, with a path that all can reach.

    Args:
        path: A folder, or a URL that Orbax can write to.
        tree: Arrays, sharded in any way, and numbers.

    Raises:
        OSError: If it could not be written, as on a full disk.

    Examples:
        >>> import os, tempfile, jax.numpy as jnp, jaxdist
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     for step in range(2):
        ...         jaxdist.checkpoint.save(folder, {"w": jnp.ones(2), "step": step})
        ...     os.listdir(folder)
        ['jaxdist_saved_2']
    """
    series = Series(path, OF_SAVE)
    series.write(max(series.numbers(), default=0) + 1, {"state": tree}, {}, keep=1)


def restore(path: str | os.PathLike[str], like: Tree) -> Tree:
    """Returns the tree that was saved at `path`, checked against its checksums.

    Args:
        path: The folder given to `save`.
        like: A tree with the saved shapes and dtypes, worker count included. Its containers and
            shardings are used, and its values are not, so `ShapeDtypeStruct`s will do.

    Raises:
        FileNotFoundError: If there is no checkpoint.
        OSError: If it could not be read.
        ValueError: If it is damaged, of a newer format, or of another model or method.

    Examples:
        >>> import tempfile, jax.numpy as jnp, jaxdist
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     jaxdist.checkpoint.save(folder, {"w": jnp.arange(2.0)})
        ...     jaxdist.checkpoint.restore(folder, like={"w": jnp.zeros(2)})["w"].tolist()
        [0.0, 1.0]
    """
    for prefix in (OF_SAVE, OF_FIT):  # in format 1, save numbered its checkpoints as fit does
        series = Series(path, prefix)
        if numbers := series.numbers():
            return series.open(numbers[-1]).read("state", like)
    raise FileNotFoundError(f"There is no checkpoint in {path}. Pass the path given to save.")
