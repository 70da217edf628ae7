"""An island on an open link: it calls a round when it is due, and answers the calls of others."""

import functools
import time
import uuid

import jax
import numpy as np

from jaxdist.base import settings, trees
from jaxdist.base.trees import Tree
from jaxdist.islands import advice, terms
from jaxdist.islands.center import Update
from jaxdist.islands.courier import PARTING_SECONDS, Courier, attempt
from jaxdist.islands.link import Line
from jaxdist.islands.model import Model
from jaxdist.islands.portion import Held, Portion
from jaxdist.islands.protocol import Absent, Answer, Entry, News, Push, Welcome
from jaxdist.islands.run import Outcome, Run
from jaxdist.islands.sites import to_host
from jaxdist.islands.stored import Stored
from jaxdist.islands.terms import Plan


class InRounds(Run):
    def __init__(self, plan: Plan, model: Model, weight: float, timeout: float, line: Line) -> None:
        super().__init__(plan, model, weight, timeout)
        self._line, self._token, self._heard, self._arrived = line, "", News(), False
        self._owner = uuid.uuid4().hex
        self._couriers = [Courier() for _ in self.fragments]  # one round must not wait for another
        self._commits, self._has_closed, self._has_left = 0, False, False
        self.counts |= {"clipped": 0, "dropped": 0}

    def join(self, leaves: list[jax.Array], stored: Stored | None) -> bool:
        model, home = self.model, self.model.home
        self.portions = [
            Portion(self.plan, part, home, whole=True, keeps_shared=False) for part in model.parts
        ]
        if stored:
            self.restore(stored)
        else:
            self.held = [self.portions[j].start(model.take(leaves, j)) for j in self.fragments]
        self._rehearse(leaves)
        self.start_call()
        welcome = self._enter(stored and stored.island, returns=False)
        advice.compare_frozen(each.get(terms.FROZEN) for each in (welcome.terms, self.plan.terms()))
        if welcome.was_empty:
            advice.warn(
                f"This island has entered a run that has no members, at its step {self.step}, and "
                "carries on from there. To start afresh, use a new link, name and checkpoint_dir."
            )
        return bool(stored) and all(update.leaves is None for update in welcome.centers)

    def _rehearse(self, leaves: list[jax.Array]) -> None:
        """Compiles before joining, so that no one waits for it."""
        context = self.context(self.plan.same_as(self.islands), 0)
        for j, (portion, held) in enumerate(zip(self.portions, self.held, strict=True)):
            sent = self.model.take(leaves, j)
            arrays, _, _ = portion.offer(held, sent, context)
            if self.plan.codec is not None:
                shapes = portion.answers.shapes
                nothing = [np.zeros(x.shape, x.dtype) for x in shapes]
                portion.follow(held.center, self.model.home.put(nothing, shapes))
            move = portion.adopt(held.center, sent, arrays, context)
            jax.block_until_ready(self.model.move(leaves, j, move))
        self.model.whole([held.center for held in self.held])
        self.mark(sent)

    def _enter(self, index: int | None, returns: bool) -> Welcome:
        centers = [[to_host(x) for x in jax.tree.leaves(held.center)] for held in self.held]
        digest = terms.digest(x for leaves in centers for x in leaves)
        given = self.plan, self.plan.terms(), settings.current(), self.weight, digest, self.step

        def enter() -> Welcome:
            while not self._has_left:
                self._token = uuid.uuid4().hex
                entry = Entry(self._token, *given, index, returns, self._owner)
                try:
                    self._line.connect()
                    server = self._line.server
                    welcome = server.join(entry) or server.join(entry, centers)
                except Absent:
                    self._check_open()
                    continue
                assert welcome is not None
                if not self._has_left:
                    self._line.listen(entry.token, welcome.news)
                    return welcome
                server.leave(entry.token)
            raise Absent

        welcome = self.wait(self._couriers[0].submit(enter))
        self.index, self._heard = welcome.island, welcome.news
        self.step, self.islands = max(self.step, *self._heard.called), len(self._heard.members)
        for j, update in enumerate(welcome.centers):
            if update.leaves is not None:
                self.held[j] = self.portions[j].start(self.portions[j].center_of(update.leaves))
        self._versions = [update.version for update in welcome.centers]
        self._answered = [self._wanted(j, self.step) for j in self.fragments]
        self._sent_at = [self.taken for _ in self.fragments]
        return welcome

    def has_news(self) -> bool:
        return self._arrived or self._line.news is not self._heard

    def agenda(self) -> tuple[bool, bool]:
        self._hear()
        if self._token not in self._heard.members:
            return False, True
        step, flights = max(self.step + 1, *self._heard.called), self.flights.items()
        self._landing = [j for j, f in flights if f.arrival.done() or f.lands_at <= self.taken + 1]
        free = [j for j in self.fragments if j not in self.flights or j in self._landing]
        sends = any(self._wanted(j, step) > self._answered[j] for j in free)
        return sends, sends or bool(self._landing)

    def advance(self, leaves: list[jax.Array]) -> list[jax.Array]:
        self.step, self.taken = max((self.step + 1, *self._heard.called)), self.taken + 1
        try:
            self._check_member()
            for j in self._landing:
                leaves = self.land(leaves, j)
            free = [j for j in self.fragments if j not in self.flights]
            due = [j for j in free if self._wanted(j, self.step) > self._answered[j]]
            for j in due:
                self._send(leaves, j, self._wanted(j, self.step))
            for j in () if self.rule.overlap else due:
                leaves = self.land(leaves, j)
        except Absent:
            self._return()
            for j, held in enumerate(self.held):
                leaves = self.model.set(leaves, j, held.center)
        self.plan_ahead()
        return leaves

    def close(self, leaves: list[jax.Array]) -> None:
        try:
            for j in list(self.flights):
                leaves = self.land(leaves, j)
            self._hear()
            self._check_member()
            self.step = max(self.step, *self._heard.called)
            unsent = [j for j in self.fragments if self._sent_at[j] < self.taken]
            for j in unsent:
                # If another has called a round that this island has yet to answer, that will do.
                called = self._heard.called[j]
                self._send(leaves, j, called if called > self._answered[j] else self.step)
            for j in unsent:
                self.outcome(j)
        except Absent:
            self._return()
        self._has_closed = True

    def leave(self) -> None:
        self._has_left, token = True, self._token
        # The last to leave has the run saved, which is worth waiting for if all has gone well.
        patience = self.time_left() if self._has_closed else PARTING_SECONDS
        warning = "The server may not have saved the run's end" * self._has_closed
        try:
            attempt(lambda: self._line.server.leave(token), patience, warning)
        finally:  # a warning may be an error
            self._line.hang_up()
            for courier in self._couriers:
                courier.join()

    def awaited(self) -> str:
        return attempt(lambda: self._line.server.awaited()) or "the server"

    def _hear(self) -> None:
        self._arrived = False
        self._heard = self._line.news
        self._check_open()
        self.islands = len(self._heard.members) or self.islands

    def _check_open(self) -> None:
        if self._line.news.ended:
            raise ConnectionError("This run has been closed. Join a new one.")

    def _check_member(self) -> None:
        if self._token not in self._heard.members:
            raise Absent

    def _return(self) -> None:
        """Joins again, after missing too many rounds or losing the server."""
        self._check_open()
        self.counts["dropped"] += sum(f.outcome is None for f in self.flights.values())
        self.flights.clear()
        self._couriers, start = [Courier() for _ in self.fragments], time.perf_counter()
        welcome = self._enter(self.index, returns=True)
        self.counts["bytes_received"] += trees.nbytes([update.leaves for update in welcome.centers])
        self.waited, self.moves = self.waited + time.perf_counter() - start, self.moves + 1

    def _wanted(self, fragment: int, step: int) -> int:
        """The latest position at which the fragment was called, or was due."""
        called = self._heard.called[fragment]
        recent = range(step, max(called, step - (self.rule.sync_every or 1)), -1)
        return next((at for at in recent if self.rule.due(at, fragment)), called)

    def _send(self, leaves: list[jax.Array], j: int, position: int) -> None:
        portion, held, sent = self.portions[j], self.held[j], self.model.take(leaves, j)
        context = self.context(self.plan.same_as(self.islands), self._commits)
        push = Push(self._token, j, self.counts["exchanges"] + 1, position, [], self.mark(sent))
        version, server = self._versions[j], self._line.server
        self._line.call(self._token, j, position)

        def cross(offered: Tree) -> Tree:
            own, start = [to_host(x) for x in offered[0]], time.perf_counter()
            answer = server.exchange(push._replace(arrays=own), version)
            return answer, *offered, time.perf_counter() - start

        def conclude(crossed: Tree) -> Outcome:
            answer, own, feedback, drift, seconds = crossed
            center, move = self._followed(portion, held.center, answer.update), None
            if answer.was_clipped or answer.was_dropped:  # nothing of a diverged island's is kept
                new = portion.start(center)
            else:
                own = self.model.home.put(answer.contribution or own, portion.messages.shapes)
                new, move = Held(center, None, feedback), portion.adopt(center, sent, own, context)
            figures = {"link_seconds": seconds, "drift": drift, "outer_norm": answer.outer_norm}
            received = trees.nbytes((*answer.update[1:], answer.contribution))
            note = functools.partial(self._note_answer, j, answer)
            return Outcome(new, move, figures, received, answer.warning, note)

        self.launch(
            j, self._couriers[j], lambda: portion.offer(held, sent, context), cross, conclude
        )
        self._answered[j], self._sent_at[j] = max(position, self._answered[j]), self.taken
        self.flights[j].arrival.add_done_callback(self._note_arrival)

    def _note_answer(self, fragment: int, answer: Answer) -> None:
        self._versions[fragment], self._commits = answer.update.version, answer.commits
        self._answered[fragment] = max(answer.position, self._answered[fragment])
        self.counts["clipped"] += answer.was_clipped
        self.counts["dropped"] += answer.was_dropped

    def _followed(self, portion: Portion, center: Tree, update: Update) -> Tree:
        if update.leaves is not None:
            return portion.center_of(update.leaves)
        for change in update.changes:
            center = portion.follow(center, self.model.home.put(change, portion.answers.shapes))
        return center

    def _note_arrival(self, _: object) -> None:
        self._arrived = True
