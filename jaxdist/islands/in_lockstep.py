"""Islands in lockstep: each gets every message, and closes every round itself."""

import time
from collections.abc import Callable

import jax
import numpy as np

from jaxdist.base.trees import Json, Tree
from jaxdist.islands import advice, terms
from jaxdist.islands.link import Channel
from jaxdist.islands.model import Model
from jaxdist.islands.portion import Held, Portion
from jaxdist.islands.run import Outcome, Run
from jaxdist.islands.sites import to_host
from jaxdist.islands.stored import Stored
from jaxdist.islands.terms import Plan


class InLockstep(Run):
    def __init__(
        self, plan: Plan, model: Model, weight: float, timeout: float, channel: Channel
    ) -> None:
        super().__init__(plan, model, weight, timeout)
        self._channel = channel
        self._indices: list[int] = []
        self._failure: BaseException | None = None

    def join(self, leaves: list[jax.Array], stored: Stored | None) -> bool:
        model, channel = self.model, self._channel
        parts = [] if stored else [model.take(leaves, j) for j in self.fragments]
        own = {
            "terms": self.plan.terms(),
            "layout": model.layout(),
            "processes": model.home.processes,
            "weight": self.weight,
            "resumes": stored and [stored.step, stored.island],
            "digest": terms.digest(map(to_host, jax.tree.leaves(parts))),
        }
        self._ask(channel.enter)
        notes = self._ask(channel.tell, own)
        whole = self._agree(own, notes)
        advice.compare_frozen(note["terms"].get(terms.FROZEN) for note in notes)
        self.portions = [
            Portion(self.plan, part, model.home, whole=whole, keeps_shared=True)
            for part in model.parts
        ]
        if stored:
            self.restore(stored)
        else:
            if len({note["digest"] for note in notes}) > 1:  # pretrained weights need not cross
                parts = [
                    self._first_islands(*pair) for pair in zip(parts, model.parts, strict=True)
                ]
            self.held = [self.portions[j].start(parts.pop(0)) for j in self.fragments]
        self._rehearse(leaves)
        self._ask(channel.tell, "ready")
        return stored is not None

    def _agree(self, own: Json, notes: list[Json]) -> bool:
        """Takes in the others' notes, and returns whether leaves must be encoded whole."""
        for rank, note in enumerate(notes):
            terms.check_same(own["terms"], note["terms"], f"island {rank}")
        steps = [note["resumes"][0] if note["resumes"] else "no state" for note in notes]
        if len(set(steps)) > 1:
            raise ValueError(
                f"The islands' states are from different steps: {', '.join(map(str, steps))}. "
                "Resume all from the latest step that each of them has saved."
            )
        self._indices = [n["resumes"][1] if n["resumes"] else rank for rank, n in enumerate(notes)]
        if len(set(self._indices)) < len(notes):
            raise ValueError(
                f"The states are those of the islands {self._indices}. Give each island its own."
            )
        whole = any(note["layout"] != own["layout"] for note in notes)
        if whole and own["processes"] > 1:
            raise ValueError(
                "The islands' parameters are sharded differently, so their processes hold "
                "different shards. Give every island the same mesh shape and specs."
            )
        weights = [note["weight"] for note in notes]
        terms.check_weights(self.rule, weights)
        self.rule.check(len(notes), lockstep=True)
        self.index, self.islands = self._indices[self._channel.rank], len(notes)
        self._order = np.argsort(self._indices)
        self._weights = (
            np.array(weights, np.float32)[self._order] if len(set(weights)) > 1 else None
        )
        return whole

    def _first_islands(self, part: Tree, like: Tree) -> Tree:
        own = [to_host(leaf) for leaf in jax.tree.leaves(part)]
        first = self._ask(self._channel.broadcast, own)
        first = jax.tree.unflatten(jax.tree.structure(like), first)
        return jax.tree.map(self.model.home.from_host, first, like)

    def _rehearse(self, leaves: list[jax.Array]) -> None:
        """Compiles now what would otherwise hold up the first exchanges."""
        self.model.check_finite(leaves)
        for j, (portion, held) in enumerate(zip(self.portions, self.held, strict=True)):
            sent, context = self.model.take(leaves, j), self.context(self.islands, 0)
            arrays, _, _ = portion.offer(held, sent, context)
            own = [to_host(x) for x in arrays]
            self._ask(self._channel.prepare, own)
            rows = [np.broadcast_to(x, (self.islands, *x.shape)) for x in own]
            _, _, move, _ = self._close(portion, held, sent, rows, context, early=False)
            jax.block_until_ready(self.model.move(leaves, j, move))

    def has_news(self) -> bool:
        return self._failure is not None

    def agenda(self) -> tuple[bool, bool]:
        if self._failure is not None:
            raise self._failure
        sends = any(self.rule.due(self.step + 1, j) for j in self.fragments)
        return sends, sends or any(f.lands_at <= self.taken + 1 for f in self.flights.values())

    def advance(self, leaves: list[jax.Array]) -> list[jax.Array]:
        self.step, self.taken = self.step + 1, self.taken + 1
        for j in self.fragments:
            due = self.rule.due(self.step, j)
            if j in self.flights and (due or self.flights[j].lands_at <= self.taken):
                leaves = self.land(leaves, j)
            if due:
                self._send(leaves, j, early=False)
                leaves = leaves if self.rule.overlap else self.land(leaves, j)
        self.plan_ahead()
        return leaves

    def close(self, leaves: list[jax.Array]) -> None:
        for j in list(self.flights):
            leaves = self.land(leaves, j)
        self._ask(self._meet, ["finish", self.step])
        for j in self.fragments:
            if not self.rule.due(self.step, j):
                self._send(leaves, j, early=True)
                self.outcome(j)
                del self.flights[j]

    def settle(self) -> None:
        for j in self.flights:
            self.outcome(j)

    def leave(self) -> None:
        for flight in self.flights.values():
            flight.arrival.cancel()
        self._channel.leave()
        self._channel.courier.join()

    def awaited(self) -> str:
        ranks = self._channel.awaited()
        names = [self._indices[rank] if self._indices else rank for rank in ranks]
        return f"island {' or '.join(map(str, names))}" if names else "the link"

    def _ask(self, call: Callable[..., Tree], *arguments: Tree) -> Tree:
        return self.wait(self._channel.courier.submit(lambda: call(*arguments)))

    def _send(self, leaves: list[jax.Array], j: int, early: bool) -> None:
        portion, held, sent = self.portions[j], self.held[j], self.model.take(leaves, j)
        context, step = self.context(self.islands, self.counts["exchanges"]), self.step
        mark = self.mark(sent)

        def cross(offered: Tree) -> Tree:
            # First, since an island that has met the others must send what they then wait for.
            own = [to_host(x) for x in offered[0]]
            start, marks = time.perf_counter(), self._meet(["sync", step], mark)
            rows = [x[self._order] for x in self._channel.gather(own)]
            return rows, *offered[1:], marks, time.perf_counter() - start

        def conclude(crossed: Tree) -> Outcome:
            rows, feedback, drift, marks, seconds = crossed
            center, shared, move, norm = self._close(portion, held, sent, rows, context, early)
            figures = {"link_seconds": seconds, "drift": drift, "outer_norm": norm}
            received = (self.islands - 1) * self.size_of(portion.messages.shapes)
            warning = advice.about_marks(marks)
            return Outcome(Held(center, shared, feedback), move, figures, received, warning)

        self.launch(
            j, self._channel.courier, lambda: portion.offer(held, sent, context), cross, conclude
        )
        self.flights[j].arrival.add_done_callback(self._note_failure)

    def _close(
        self, portion: Portion, held: Held, sent: Tree, rows: Tree, context: Tree, early: bool
    ) -> Tree:
        gathered = list(map(self.model.home.from_hosts, rows, portion.messages.shapes))
        indices = np.sort(self._indices).astype(np.int32)
        return portion.close(held, sent, gathered, indices, self._weights, context, np.bool_(early))

    def _meet(self, place: Json, mark: int | None = None) -> list[int | None]:
        """Makes sure that all are at the same `place`, and returns their marks."""
        if self._failure is not None:
            raise self._failure
        notes = self._channel.tell([*place, mark])
        for index, (call, step, _) in zip(self._indices, notes, strict=True):
            if [call, step] != place:
                raise RuntimeError(
                    f"Island {self.index}'s {place[0]} at step {place[1]} met island {index}'s "
                    f"{call} at step {step}. In lockstep every island must take the same number "
                    "of steps: bound the loop by a count, and not by the end of an island's data."
                )
        return [mark for _, _, mark in notes]

    def _note_failure(self, arrival: Tree) -> None:
        if self._failure is None and not arrival.cancelled():
            self._failure = arrival.exception()
