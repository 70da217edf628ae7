"""One island's part in a run: what it holds, what it has in flight, and how long it has waited."""

import concurrent.futures
import dataclasses
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import jax

from jaxdist.base.trees import Tree
from jaxdist.islands import advice, sites
from jaxdist.islands.courier import Courier
from jaxdist.islands.model import Model
from jaxdist.islands.portion import Held, Portion
from jaxdist.islands.stored import Stored
from jaxdist.islands.terms import Plan
from jaxdist.rule import Context

_T = TypeVar("_T")


class Outcome(NamedTuple):
    """What an exchange makes of a fragment. Without a `move`, the island goes to the center."""

    held: Held
    move: Tree
    figures: dict[str, Tree]
    received: int = 0
    warning: str | None = None
    note: Callable[[], None] | None = None  # to run on the caller's thread


@dataclasses.dataclass
class Flight:
    """An exchange whose move has yet to be made, at the latest when `taken` reaches `lands_at`."""

    lands_at: int
    arrival: Future[Tree]
    conclude: Callable[[Tree], Outcome] | None = None  # if `arrival` is not the outcome yet
    outcome: Outcome | None = None


class Run:
    """The base of the two ways to take part: in lockstep, and in called rounds.

    Attributes:
        step: The run's position.
        taken: This island's own steps since it joined.
        counts: Running totals, for `metrics`.
        figures: About the latest exchange, for `metrics`.
    """

    def __init__(self, plan: Plan, model: Model, weight: float, timeout: float) -> None:
        self.plan, self.rule, self.model = plan, plan.rule, model
        self.weight, self.timeout = weight, timeout
        self.index, self.islands, self.step, self.taken = 0, 1, 0, 0
        self.portions: list[Portion] = []
        self.held: list[Held] = []
        self.flights: dict[int, Flight] = {}
        self.counts = dict.fromkeys(("exchanges", "bytes_sent", "bytes_received"), 0)
        self.figures: dict[str, Tree] = dict.fromkeys(("link_seconds", "drift", "outer_norm"), 0.0)
        self.waited, self.moves = 0.0, 0
        self.quiet_until = 0  # the step before which nothing is due
        self.fragments = range(len(model.parts))
        self.start_call()

    def join(self, leaves: list[jax.Array], stored: Stored | None) -> bool:
        """Returns whether the island carries on from its own parameters, and not the center."""
        raise NotImplementedError

    def has_news(self) -> bool:
        raise NotImplementedError

    def agenda(self) -> tuple[bool, bool]:
        """Whether the next step sends, and whether it moves. It touches no device."""
        raise NotImplementedError

    def advance(self, leaves: list[jax.Array]) -> list[jax.Array]:
        """Takes the step that `agenda` looked at. If that had nothing, `leaves` is empty."""
        raise NotImplementedError

    def close(self, leaves: list[jax.Array]) -> None:
        raise NotImplementedError

    def leave(self) -> None:
        raise NotImplementedError

    def awaited(self) -> str:
        raise NotImplementedError

    def settle(self) -> None:
        """Completes what `center` and `state` should include of the exchanges in flight."""

    def plan_ahead(self) -> None:
        ahead = range(self.step + 1, self.step + 1 + (self.rule.sync_every or 1))
        due = (step for step in ahead if any(self.rule.due(step, j) for j in self.fragments))
        landings = (self.step + flight.lands_at - self.taken for flight in self.flights.values())
        self.quiet_until = min((next(due, ahead.stop), *landings))

    def start_call(self) -> None:
        self._deadline = time.monotonic() + self.timeout

    def time_left(self) -> float:
        return self._deadline - time.monotonic()

    def wait(self, future: Future[_T]) -> _T:
        if not concurrent.futures.wait([future], self.time_left()).done:
            raise TimeoutError(
                f"This island has waited {self.timeout:g} s, at step {self.step}, for "
                f"{self.awaited()}. See whether that is still running, or raise timeout."
            )
        return future.result()

    def outcome(self, fragment: int) -> Outcome:
        flight = self.flights[fragment]
        if flight.outcome is None:
            arrived = self.wait(flight.arrival)
            flight.outcome = outcome = flight.conclude(arrived) if flight.conclude else arrived
            flight.conclude = None  # and with it the copy that was sent
            self.held[fragment] = outcome.held
            self.counts["bytes_received"] += outcome.received
            self.figures |= outcome.figures
            if outcome.note:
                outcome.note()
            if outcome.warning:
                advice.warn(outcome.warning)
        return flight.outcome

    def land(self, leaves: list[jax.Array], fragment: int) -> list[jax.Array]:
        if not self.flights[fragment].arrival.done():
            jax.block_until_ready(leaves)  # until then the devices are training, and not waiting
            start = time.perf_counter()
            try:
                self.wait(self.flights[fragment].arrival)
            finally:
                self.waited += time.perf_counter() - start
        held, move, *_ = self.outcome(fragment)
        del self.flights[fragment]
        self.moves += 1
        if move is None:
            return self.model.set(leaves, fragment, held.center)
        return self.model.move(leaves, fragment, move)

    def launch(
        self,
        fragment: int,
        courier: Courier,
        offer: Callable[[], Tree],
        cross: Callable[[Tree], Tree],
        conclude: Callable[[Tree], Outcome],
    ) -> None:
        """Starts an exchange. `cross` blocks, and the stages around it run programs at home."""
        lands_at = self.taken + self.rule.overlap
        # On the user's devices a program must be queued now, ahead of the next steps. One for
        # several devices may hold collectives, so it must have the same place in every queue.
        if self.model.home is self.model.near or self.model.home.mesh:
            offered = offer()
            flight = Flight(lands_at, courier.submit(lambda: cross(offered)), conclude)
        else:
            flight = Flight(lands_at, courier.submit(lambda: conclude(cross(offer()))))
        self.flights[fragment] = flight
        self.counts["exchanges"] += 1
        self.counts["bytes_sent"] += self.size_of(self.portions[fragment].messages.shapes)

    def size_of(self, shapes: list[jax.ShapeDtypeStruct]) -> int:
        """The bytes that the island's processes hold of such arrays, and so send."""
        return self.model.home.processes * sum(map(sites.bytes_held, shapes))

    def context(self, workers: int, commits: int) -> Context:
        return Context(self.step, self.index, workers, round=commits)

    def mark(self, sent: Tree) -> int | None:
        """On the first exchange, a number that only islands with the same Δ share."""
        return None if self.counts["exchanges"] else advice.mark(sent, self.model.home)

    def restore(self, stored: Stored) -> None:
        self.step, self.held = stored.step, list(stored.held)
        self.counts |= stored.counts
        for fragment, (steps, move) in stored.moves.items():
            arrival: Future[Outcome] = Future()
            # The move is donated when it is made, and the user's state must outlive that.
            arrival.set_result(Outcome(self.held[fragment], self.model.copy(move), {}))
            self.flights[fragment] = Flight(steps, arrival)
