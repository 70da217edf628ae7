"""The checkpoints of one call to `fit`."""

import dataclasses
import os
from collections.abc import Iterator

import jax
import numpy as np

from jaxdist.base import finite
from jaxdist.base.trees import Json, Tree
from jaxdist.checkpoint.series import OF_FIT, Series
from jaxdist.checkpoint.stored import Stored
from jaxdist.data import ArrayBatches, Leg
from jaxdist.job import Job
from jaxdist.training.report import Reporter


class Checkpoints:
    """Each holds a run's state, its place in the data and its losses. The latest two are kept.

    They are numbered by steps per worker in lockstep, and by all workers' steps otherwise.

    Attributes:
        legs: The run so far, the present leg last.
    """

    def __init__(
        self, path: str | os.PathLike[str], every: int | None, lockstep: bool, reporter: Reporter
    ) -> None:
        self._series, self.every = Series(path, OF_FIT), every
        self._series.create()  # so that a wrong path shows before the training, not after it
        self._lockstep, self._reporter = lockstep, reporter
        self.legs: list[Leg] = []
        self._written: set[int] = set()

    def usable(self, job: Job, a_step: int, *, below: int | None = None) -> Iterator[Stored]:
        """Those to resume from, the best first. Their numbers go up by `a_step` a step of `job`."""
        if not (numbers := self._series.numbers()):
            return
        newest = self._series.open(numbers[-1])
        if newest.facts.get("lockstep") != self._lockstep:
            writer = {True: "fit in lockstep", False: "fit outside lockstep", None: "save"}
            raise ValueError(
                f"{newest.name} was written by {writer[newest.facts.get('lockstep')]}, and this "
                "protocol cannot resume from it. Use the same protocol, or another checkpoint_dir."
            )
        usable = [number for number in numbers if below is None or number < below]
        if numbers[-1] > job.steps * a_step or not (usable or job.opt_state is not None):
            raise ValueError(
                f"{newest.name} is at or past the end of this run. Raise steps to train on, or "
                "use another checkpoint_dir."
            )
        if job.opt_state is not None:  # it stands for the run up to there
            usable = [number for number in usable if number > job.first_step * a_step]
        yield from map(self._series.open, reversed(usable))

    def resume(self, job: Job, stored: Stored | None, done: list[int]) -> Job:
        """Takes over the losses, and returns `job` with its data where `stored` left it.

        `done` is the step that each of this call's workers starts from.
        """
        arrays = job.batches if isinstance(job.batches, ArrayBatches) else None
        size, self.legs = arrays.batch_size if arrays else None, []
        if not stored:
            self._reporter.load({"losses": np.zeros(0), "workers": np.zeros(0)})
            self.legs = [*arrays.legs] if arrays else []
        else:
            count, was = stored.facts["losses"], steps_done(stored)
            like = {"losses": np.zeros(count), "workers": np.zeros(count, np.int32)}
            self._reporter.load(stored.read("history", like))
            self.legs = [
                Leg(*leg) for leg in stored.facts.get("legs", [(size, [0] * len(was), was)])
            ]
        if not self.legs or (self.legs[-1].batch_size, self.legs[-1].last) != (size, done):
            self.legs.append(Leg(size, list(done), list(done)))
        return dataclasses.replace(job, batches=arrays.after(self.legs)) if arrays else job

    def write(
        self, done: list[int], items: dict[str, Tree], facts: Json, *, again: bool = False
    ) -> None:
        """One that is there already stays as it is, unless this call wrote it and asks `again`."""
        number, history = done[0] if self._lockstep else sum(done), self._reporter.history()
        if (again and number in self._written) or number not in self._series.numbers():
            self._written.add(number)
            legs = [*self.legs[:-1], self.legs[-1]._replace(last=done)]
            own = {"lockstep": self._lockstep, "losses": len(history["losses"]), "legs": legs}
            self._series.write(number, {**items, "history": history}, facts | own, keep=2)


def steps_done(stored: Stored) -> list[int]:
    """Each worker's steps, for the workers that wrote it."""
    return stored.facts.get("done") or [stored.facts["step"]] * stored.facts["workers"]


def check_model(params: Tree) -> None:
    if not finite.is_finite(params):
        raise FloatingPointError(
            "The trained parameters are not finite: a gradient or an update overflowed. Lower the "
            "learning rate, clip the gradients, or wrap the optimizer in jaxdist.skip_nonfinite."
        )


def stacked_like(tree: Tree, count: int) -> Tree:
    shapes = jax.eval_shape(lambda tree: tree, tree)
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), shapes)
