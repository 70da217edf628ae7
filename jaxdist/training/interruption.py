"""Holding Ctrl-C and SIGTERM back until the run is between two steps, and has been saved."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeAlias

import jax
from jax.experimental import multihost_utils

from jaxdist.base.trees import Tree

Handler: TypeAlias = Callable[[int, FrameType | None], object]


class Interruption:
    """Runs the handlers that were in place, and keeps what they raise, but for a second Ctrl-C.

    Attributes:
        error: What is to be raised once the run has ended.
        holding: Whether there is a run to lose yet.
    """

    def __init__(self, saves: bool) -> None:
        self.error: BaseException | None = None
        self.holding = self._in_users_code = False
        self._alone, self._saves = jax.process_count() == 1, saves
        # jax.distributed has SIGTERM to itself, and tells all processes of one step to stop at.
        self._agrees = saves and not self._alone and jax.config.jax_enable_preemption_service  # type: ignore[attr-defined]
        self._before: dict[int, Tree] = {}

    def __enter__(self) -> "Interruption":
        numbers = [signal.SIGINT, signal.SIGTERM] if self._saves else [signal.SIGINT]
        if not self._alone:
            relays = self._agrees and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
            numbers = [signal.SIGINT] if relays else []
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (None, signal.SIG_IGN):
                self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._handle:  # else a callback has set its own
                signal.signal(number, handler)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        handler: Handler = self._before[number] if callable(self._before[number]) else _exit
        try:
            handler(number, frame)
        except BaseException as error:
            if not self.holding or (self.error and number == signal.SIGINT):
                raise
            if not self.error:
                self.error = error
                if not self._alone:
                    signal.raise_signal(signal.SIGTERM)
                elif self._in_users_code:
                    raise

    def is_due(self, step: int) -> bool:
        """In lockstep, whether to end after `step`. All processes get the same answer."""
        if self._alone:
            return self.error is not None
        if due := bool(self._agrees) and multihost_utils.reached_preemption_sync_point(step):
            self.error = self.error or SystemExit(128 + signal.SIGTERM)
        return due

    def fetch(self, batches: Iterator[Tree]) -> Tree:
        """The next batch, unless the run is sure to end before it is needed."""
        return None if self._alone and self.error else self.call(next, batches)

    def call(self, users_code: Callable[..., Tree], *arguments: Tree) -> Tree:
        """It may wait for ever, so a signal cuts it short. Then the result is None."""
        if not (self._alone and self.holding) or self.error:
            return users_code(*arguments)
        try:
            self._in_users_code = True
            return users_code(*arguments)
        except BaseException as error:
            if not isinstance(error, KeyboardInterrupt) and error is not self.error:
                raise
            self.error = error
            return None
        finally:
            self._in_users_code = False


def _exit(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)
