"""Imitating machines of uneven speed."""

import time
from collections.abc import Iterator

from jaxdist.base.trees import Tree
from jaxdist.data import BatchSource

STEP_SECONDS = 0.01


def paced(source: BatchSource, slowdown: float, seconds: float = STEP_SECONDS) -> BatchSource:
    """Gives each worker a batch every `seconds` at most, and worker 0 `slowdown` times more rarely.

    The wait stands for work on a machine of the worker's own, so waits overlap, also in lockstep.
    """

    def batches(worker_id: int, start_step: int) -> Iterator[Tree]:
        pause, ready = seconds * (slowdown if worker_id == 0 else 1), 0.0
        for batch in source(worker_id, start_step):
            time.sleep(max(0, ready - time.perf_counter()))
            ready = time.perf_counter() + pause
            yield batch

    return batches
