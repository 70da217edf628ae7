"""`fit` under the asynchronous and parameter-server protocols, with a thread for each worker."""

import math
import threading
import time
import warnings
from collections.abc import Sequence

from jaxdist.asynchronous.budget import Budget
from jaxdist.asynchronous.roster import Roster
from jaxdist.asynchronous.server import Server
from jaxdist.asynchronous.worker import LocalTurns, Worker, merge_figures
from jaxdist.base import devices, settings
from jaxdist.lock_free.worker import LockFreeWorker, SharedMemory
from jaxdist.training.progress import Progress
from jaxdist.training.report import Result

_POLL_SECONDS = 0.05
# How long to wait for a worker that is stuck in the user's code, after Ctrl-C and after an error.
_INTERRUPT_GRACE, _ERROR_GRACE = 1.5, 30.0


def train(
    center: Server | SharedMemory, workers: Sequence[Worker | LockFreeWorker], progress: Progress
) -> Result:
    budget = Budget(progress.total, progress.done, progress.backlog)

    def save() -> None:
        progress.add(budget.drain(0))
        states = devices.stack([worker.state() for worker in workers])
        arrays, marks = center.arrays(), [worker.marks for worker in workers]
        progress.save({"hub": arrays, "workers": states}, center.books() | {"marks": marks})

    with _Threads(workers, center, budget) as threads:
        running = progress.interruption.holding = True
        while running and not progress.is_ending:
            running = threads.are_running()
            progress.add(budget.drain(_POLL_SECONDS if running else 0))
            progress.announce(center.model, center.metrics)
            if running and progress.checkpoint_is_due():
                with budget.paused() as whole:
                    if whole:
                        save()
        if error := progress.interruption.error:
            threads.hurry()
        threads.stop()
        # Only a checkpoint is worth a long wait after a signal.
        patience = None if progress.checkpoints else _INTERRUPT_GRACE
        if error and not budget.wait_until_idle(patience):
            raise error
        if progress.is_ending:
            budget.wait_until_idle(None)
    progress.add(budget.drain(0))

    if progress.checkpoints:
        save()
    for i in [*threads.unfinished]:
        workers[i].finish()
    center.settle()
    figures = {**center.metrics(), **merge_figures([worker.figures() for worker in workers])}
    arrays, first = center.arrays(), workers[0]
    if isinstance(first, LockFreeWorker):  # the others' state differs only in its counters
        own = [(first.stepper.row_step.join(arrays["row_state"], first.stepper.private), (None,))]
    else:
        own = [worker.own() for worker in workers if isinstance(worker, Worker)]
    return progress.result(center.model(), arrays, figures, own)


class _Threads:
    """Leaving the block stops and joins them, and raises the first error.

    Attributes:
        unfinished: The workers that still hold work, so that a checkpoint can come before it.
    """

    def __init__(
        self, workers: Sequence[Worker | LockFreeWorker], roster: Roster, budget: Budget
    ) -> None:
        self._workers, self._roster, self._budget = workers, roster, budget
        self.unfinished, self._settings = list(range(len(workers))), settings.current()
        self._errors: list[BaseException] = []
        self._ended: list[int] = []
        self._deadline = math.inf
        self._threads = [
            threading.Thread(target=self._work, args=(i,), name=f"jaxdist worker {i}", daemon=True)
            for i in self.unfinished
        ]

    def _work(self, i: int) -> None:
        try:
            with settings.applied(self._settings):
                if not self._workers[i].run(LocalTurns(self._roster, self._budget, i)):
                    self._budget.claim(i, 0)
                    self._workers[i].finish()
                    self.unfinished.remove(i)
                self._roster.leave(i)
        except BaseException as error:
            error.add_note(f"Raised on worker {i}, at its step {self._workers[i].steps + 1}.")
            self._errors.append(error)
            self.stop()
        finally:
            self._budget.release(i)
            self._ended.append(i)
            self._budget.wake()

    def stop(self) -> None:
        self._budget.stop()
        self._roster.dismiss()

    def hurry(self) -> None:
        self._deadline = time.monotonic() + _INTERRUPT_GRACE

    def are_running(self) -> bool:
        return not self._errors and len(self._ended) < len(self._threads)

    def __enter__(self) -> "_Threads":
        try:
            for thread in self._threads:
                thread.start()
        except BaseException as error:
            self.__exit__(type(error), error)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        self.stop()
        grace = _INTERRUPT_GRACE if isinstance(error, KeyboardInterrupt) else _ERROR_GRACE
        deadline = min(self._deadline, time.monotonic() + grace)
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                warnings.warn(f"{thread.name} is busy, and will end after its step.", stacklevel=1)
        if self._errors and error is None:
            raise self._errors[0]
