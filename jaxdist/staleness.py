"""What to do about an update that was computed from old parameters."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax

from jaxdist.base import arguments, trees
from jaxdist.base.trees import Tree

__all__ = ["StalenessPolicy", "dc_asgd", "inverse"]


def inverse(staleness: int) -> float:
    """The factor 1 / max(staleness, 1).

    Examples:
        >>> from jaxdist import staleness
        >>> [staleness.inverse(late) for late in (0, 1, 4)]
        [1.0, 1.0, 0.25]
    """
    return 1 / max(staleness, 1)


@dataclasses.dataclass(frozen=True)
class DelayCompensation:
    # g + λg²(now − then) = (g − λg²·then) + λg²·now, a line that can be queued and averaged
    strength: float

    def line(self, grads: Tree, then: Tree) -> tuple[Tree, Tree]:
        slopes = jax.tree.map(lambda g: self.strength * g * g, trees.widen(grads))
        return jax.tree.map(lambda g, slope, x: g - slope * x, grads, slopes, then), slopes

    def at(self, line: tuple[Tree, Tree], now: Tree) -> Tree:
        return jax.tree.map(lambda base, slope, x: base + slope * x, *line, now)

    def correct(self, grads: Tree, then: Tree, now: Tree) -> Tree:
        return self.at(self.line(grads, then), now)


Compensation: TypeAlias = Callable[[int], float] | DelayCompensation


def dc_asgd(strength: float) -> DelayCompensation:
    """Corrects a late gradient g to g + `strength` · g² · (x now − x then).

    Examples:
        >>> import jaxdist, optax
        >>> policy = jaxdist.StalenessPolicy(compensation=jaxdist.staleness.dc_asgd(0.5))
        >>> server = jaxdist.host.ParameterServer(0.0, optax.sgd(1.0), workers=2, policy=policy)
        >>> versions = [server.pull(worker)[1] for worker in range(2)]
        >>> [server.push(worker, 1.0, versions[worker]) for worker in range(2)]
        [True, True]
        >>> float(server.pull(0)[0])
        -1.5

    References:
        Zheng et al., Asynchronous Stochastic Gradient Descent with Delay Compensation, 2017.
    """
    return DelayCompensation(arguments.number_between("strength", strength, 0, closed="["))


def check_compensation(compensation: Compensation | None) -> None:
    if compensation is dc_asgd or not (
        compensation is None
        or callable(compensation)
        or isinstance(compensation, DelayCompensation)
    ):
        raise TypeError(
            "compensation must be a function from staleness to a factor, such as "
            f"staleness.inverse, or staleness.dc_asgd(strength), but got {compensation!r}."
        )


def factor(compensation: Compensation | None, staleness: int) -> float:
    """What a step of this staleness is scaled by."""
    if not callable(compensation):
        return 1.0
    name = f"The compensation's factor at staleness {staleness}"
    return arguments.number_between(name, float(compensation(staleness)), 0, closed="[")


@dataclasses.dataclass(frozen=True)
class StalenessPolicy:
    """Four independent choices about late workers. Staleness counts steps of the shared model.

    Attributes:
        compensation: A function from staleness to a factor, such as `inverse`, or `dc_asgd(...)`.
            A factor scales the step, not the gradient, so that Adam cannot cancel it. Merged
            gradients are weighted by their factors, and the step by the mean factor. A push
            whose factor is 0 is dropped.
        max_staleness: Drops and counts a push that is later than this.
        max_lead: Blocks a worker that is more than this many pushes ahead of the slowest one
            that has not left: stale synchronous parallel.
        quorum: Steps on the mean of the pushes once this many distinct workers, or all that are
            left, have pushed. With `max_staleness=0` the others are backup workers.

    Examples:
        >>> import jaxdist, optax
        >>> policy = jaxdist.StalenessPolicy(max_staleness=0)
        >>> server = jaxdist.host.ParameterServer(0.0, optax.sgd(1.0), workers=2, policy=policy)
        >>> versions = [server.pull(worker)[1] for worker in range(2)]
        >>> [server.push(worker, 1.0, versions[worker]) for worker in range(2)]
        [True, False]
        >>> float(server.pull(0)[0])
        -1.0
    """

    compensation: Compensation | None = None
    max_staleness: int | None = None
    max_lead: int | None = None
    quorum: int = 1

    def __post_init__(self) -> None:
        check_compensation(self.compensation)
        arguments.whole_number("quorum", self.quorum)
        for name in ("max_staleness", "max_lead"):
            if getattr(self, name) is not None:
                arguments.whole_number(name, getattr(self, name), minimum=0)

    def factor(self, staleness: int) -> float:
        """What a push of this staleness is scaled by; 0 if it is dropped."""
        if self.max_staleness is not None and staleness > self.max_staleness:
            return 0.0
        return factor(self.compensation, staleness)
