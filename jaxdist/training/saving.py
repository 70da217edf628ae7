"""The checkpoints of one call to `fit`."""

import os
from typing import Any

import jax
import numpy as np

from jaxdist.checkpoint.storage import Folder, Stored
from jaxdist.host import intake
from jaxdist.training.report import Reporter
from jaxdist.trees import Tree


class Checkpoints:
    """Each holds a run's state and its losses. The latest two are kept.

    They are numbered by steps per worker in lockstep, and by all workers' steps otherwise.
    """

    def __init__(self, path: str | os.PathLike[str], every: int | None, lockstep: bool) -> None:
        self._folder, self.every, self._lockstep = Folder(path, keep=2), every, lockstep

    def close(self) -> None:
        self._folder.manager.close()

    def latest(self, up_to: int, *, below: int | None = None) -> Stored | None:
        """The checkpoint to resume from, which must not be past `up_to`."""
        if not (numbers := self._folder.steps()):
            return None
        stored = self._folder.open(numbers[-1])
        if stored.facts.get("lockstep") != self._lockstep:
            writer = {True: "fit in lockstep", False: "fit outside lockstep", None: "save"}
            raise ValueError(
                f"{stored.name} was written by {writer[stored.facts.get('lockstep')]}, and this "
                "protocol cannot resume from it. Use the same protocol, or another checkpoint_dir."
            )
        usable = [number for number in numbers if below is None or number < below]
        if numbers[-1] > up_to or not usable:
            raise ValueError(
                f"{stored.name} is at or past the end of this run. Raise steps to train on, or "
                "use another checkpoint_dir."
            )
        return stored if usable[-1] == numbers[-1] else self._folder.open(usable[-1])

    def write(
        self, number: int, items: dict[str, Tree], facts: dict[str, Any], history: Tree
    ) -> None:
        if number not in self._folder.steps():
            facts = {**facts, "lockstep": self._lockstep, "losses": len(history["losses"])}
            self._folder.write(number, {**items, "history": history}, facts)


def load_history(stored: Stored, reporter: Reporter) -> None:
    count = stored.facts["losses"]
    reporter.load(
        stored.read("history", {"losses": np.zeros(count), "workers": np.zeros(count, np.int32)})
    )


def check_model(params: Tree) -> None:
    if not intake.is_finite(params):
        raise FloatingPointError(
            "The trained parameters are not finite: a gradient or an update overflowed. Lower the "
            "learning rate, clip the gradients, or wrap the optimizer in jaxdist.skip_nonfinite."
        )


def stacked_like(tree: Tree, count: int) -> Tree:
    shapes = jax.eval_shape(lambda tree: tree, tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), shapes)
