"""What an algorithm is: pure functions that know no axis, thread or socket."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxdist import trees
from jaxdist.trees import Tree


@dataclasses.dataclass(frozen=True)
class Context:
    """What a driver tells a rule about the current step. It can gain fields.

    Attributes:
        step: The worker's step, counted from 1.
        worker: The worker's index. `commit` must not depend on it.
        workers: The number of workers, a Python int.
        extra: The extra arguments given to `update`, to pass on to an inner optimizer.
    """

    step: Any
    worker: Any
    workers: int
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)


class Rule:
    """A distributed algorithm. Subclass it, override what differs, and pass it to `from_rule`.

    Workers share a model, the *center*. Each step runs `step`. Each exchange then runs `send`,
    `meet`, `commit` and `receive`, in that order. In lockstep `commit` gets the sum of every
    worker's contribution; under the other protocols it gets them as they arrive.

    Attributes:
        name: Names the method in stored state and in errors. Defaults to the class's name.
        sync_every: Steps from one exchange to the next. None means that workers exchange on every
            step and never stray from the center: their parameters are the center, no copy is
            kept, and their update is the change that `commit` returns, without `receive`.
        warmup_steps: Steps at the start on which workers share their gradients instead.
        fragments: The number of groups of leaves that take turns to be exchanged. The four
            functions of an exchange then see trees with None for the other groups' leaves.
        commits_in_rounds: Outside lockstep, whether `commit` waits for as many contributions as
            there are workers, with `interim` standing in for the center meanwhile.
    """

    sync_every: int | None = None
    warmup_steps: int = 0
    fragments: int = 1
    commits_in_rounds: bool = False

    @property
    def name(self) -> str:
        return type(self).__name__

    def check(self, workers: int, lockstep: bool) -> None:
        """Raises ValueError if the rule cannot run with this many workers, or in this way."""

    def init_local(self, params: Tree) -> Tree:
        """Returns the state that each worker keeps for itself."""
        return None

    def init_shared(self, center: Tree) -> Tree:
        """Returns the state that belongs with the center."""
        return None

    def step(self, local: Tree, params: Tree, grads: Tree, context: Context) -> tuple[Tree, Tree]:
        """Returns the worker's own update and its new local state."""
        return grads, local

    def send(self, params: Tree, update: Tree, anchor: Tree, context: Context) -> Tree:
        """Returns a params-shaped message. `anchor` is the center as the worker last saw it."""
        return update

    def meet(self, center: Tree, message: Tree, context: Context) -> Tree:
        """Returns what the message contributes, given the center as it is now."""
        return message

    def commit(
        self, shared: Tree, center: Tree, total: Tree, count: Any, context: Context
    ) -> tuple[Tree, Tree]:
        """Returns the center's change and new shared state, given `count` summed contributions."""
        raise NotImplementedError(f"{self.name} must define commit.")

    def interim(self, center: Tree, total: Tree, context: Context) -> Tree:
        """Returns what workers take for the center while a round, so far `total`, is open."""
        return center

    def receive(
        self, params: Tree, update: Tree, contribution: Tree, center: Tree, context: Context
    ) -> Tree:
        """Returns the worker's update on an exchange step; by default, a move to the center."""
        return trees.subtract(center, params)

    def due(self, step: Any, fragment: int = 0) -> Any:
        """Whether `fragment` is exchanged on this step."""
        period, since = self.sync_every or 1, step - self.warmup_steps
        return (since > 0) & ((since + fragment * period // self.fragments) % period == 0)
