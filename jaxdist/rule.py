"""What an algorithm is: pure functions that know no axis, thread or socket."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import jax
import numpy as np
import optax

from jaxdist.base import trees
from jaxdist.base.trees import Count, Flag, Tree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a driver tells a rule about the current step. It can gain fields.

    Attributes:
        step: The worker's step, counted from 1. In `meet` and `commit`, the latest sender's.
        worker: The worker's index. `commit` must not depend on it.
        workers: The number of workers, a Python int.
        extra: The extra arguments given to `update`, to pass on to an inner optimizer.
        round: How many commits, of any fragment, have come before.
        share: With `worker_weight`, the worker's weight over the mean one. Otherwise None.
        dtypes: Those of the gradients' leaves, where the driver knows them. Otherwise None.

    Examples:
        >>> import jaxdist
        >>> class Decaying(jaxdist.Rule):
        ...     def commit(self, shared, center, total, count, context):
        ...         return -total / count / (1 + context.round), shared
        >>> Decaying().commit(None, 0.0, 8.0, 2, jaxdist.Context(4, 0, 2, round=3))
        (-1.0, None)
    """

    step: Count
    worker: Count
    workers: int = dataclasses.field(metadata={"static": True})
    extra: Mapping[str, Tree] = dataclasses.field(default_factory=dict)
    round: Count = 0
    share: jax.Array | None = None
    dtypes: tuple[np.dtype, ...] | None = dataclasses.field(default=None, metadata={"static": True})


class LockFree(NamedTuple):
    """How a rule runs with no exchange at all; `hogwild` describes the fields."""

    inner: optax.GradientTransformationExtraArgs
    path: str
    atomic: bool
    merge_every: int | None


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
        split_leaves: Whether a fragment may have only some rows of a large leaf.
        overlap: Steps from an exchange until the worker makes the move that `receive` gave it.
        commits_in_rounds: Outside lockstep, whether `commit` waits for as many contributions as
            there are workers, with `interim` standing in for the center meanwhile.
        reduces: Whether `commit` applies the "mean" or the "sum" of the contributions. When the
            number of workers changes, that decides how what they have not sent is shared out.
        weighs_itself: Whether `step` applies `Context.share`. Otherwise the driver scales the
            contribution by it.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxdist
        >>> class MajorityVote(jaxdist.Rule):
        ...     def send(self, params, update, anchor, context):
        ...         return jax.tree.map(jnp.sign, update)
        ...
        ...     def commit(self, shared, center, total, count, context):
        ...         return jax.tree.map(lambda votes: -0.5 * jnp.sign(votes), total), shared
        >>> tx = jaxdist.from_rule(MajorityVote())
        >>> step = lambda grad: tx.update(grad, tx.init(0.0))[0]
        >>> jax.vmap(step, axis_name="workers")(jnp.array([1.0, 2.0, -90.0])).tolist()
        [-0.5, -0.5, -0.5]
    """

    sync_every: int | None = None
    warmup_steps: int = 0
    fragments: int = 1
    split_leaves: bool = False
    overlap: int = 0
    commits_in_rounds: bool = False
    reduces: str = "mean"
    weighs_itself: bool = False

    @property
    def name(self) -> str:
        """Names the method in stored state and in errors."""
        return type(self).__name__

    @property
    def sends_gradients(self) -> bool:
        """Whether a message is just the gradient: true unless `step` or `send` is overridden."""
        return type(self).step is Rule.step and type(self).send is Rule.send

    @property
    def takes_steps(self) -> bool:
        """Whether the rule makes the worker's update itself: true if `step` is overridden."""
        return type(self).step is not Rule.step

    @property
    def meets(self) -> bool:
        """Whether a contribution differs from its message: true if `meet` is overridden."""
        return type(self).meet is not Rule.meet

    @property
    def commits_early(self) -> bool:
        """Whether a closing exchange has a commit of its own: true if `commit_early` is defined."""
        return type(self).commit_early is not Rule.commit_early

    def lock_free(self) -> LockFree | None:
        """Has the asynchronous protocol add messages straight into shared memory, if not None."""
        return None

    def map_inner(self, fn: Callable[[optax.GradientTransformation], Tree]) -> Self:
        """Returns a copy whose `inner` optimizer, if it has one, is `fn(inner)`."""
        rule = copy.copy(self)
        if (inner := getattr(self, "inner", None)) is not None:
            object.__setattr__(rule, "inner", fn(inner))  # also of a frozen dataclass
        return rule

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
        self, shared: Tree, center: Tree, total: Tree, count: Count, context: Context
    ) -> tuple[Tree, Tree]:
        """Returns the center's change and new shared state, given `count` summed contributions."""
        raise NotImplementedError(f"{self.name} must define commit.")

    def commit_early(
        self, shared: Tree, center: Tree, total: Tree, count: Count, context: Context
    ) -> tuple[Tree, Tree]:
        """If defined, stands in for `commit` when a run is closed before the fragment is due."""
        raise NotImplementedError

    def interim(self, center: Tree, total: Tree, context: Context) -> Tree:
        """Returns what workers take for the center while a round, so far `total`, is open."""
        return center

    def receive(
        self, params: Tree, update: Tree, contribution: Tree, center: Tree, context: Context
    ) -> Tree:
        """Returns the worker's update on an exchange step; by default, a move to the center."""
        return trees.subtract(center, params)

    def due(self, step: Count, fragment: int = 0) -> Flag:
        """Whether `fragment` is exchanged on this step."""
        period, since = self.sync_every or 1, step - self.warmup_steps
        return (since > 0) & ((since + fragment * period // self.fragments) % period == 0)
