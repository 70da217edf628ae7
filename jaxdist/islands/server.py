"""The server of an open run: who is a member, which round is called, and when it closes."""

import dataclasses
import statistics
import threading
import time
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxdist.base import settings
from jaxdist.fragments import Fragments
from jaxdist.islands import advice, terms
from jaxdist.islands.center import Center, Update
from jaxdist.islands.keeping import Keeper, Snapshot
from jaxdist.islands.members import FIRST_SECONDS, MISSES, Member
from jaxdist.islands.protocol import Absent, Answer, Entry, News, Push, Welcome
from jaxdist.islands.sites import Site
from jaxdist.rule import Context

LISTEN_SECONDS = 1.0
_SILENT_SECONDS = 5 * LISTEN_SECONDS


@dataclasses.dataclass
class _Round:
    """A fragment's next round. Δs that missed the last wait in it for its call."""

    after: int  # the position of the last
    last_called_at: float | None = None  # or the run's start
    interval: float = FIRST_SECONDS  # of a period, at the pace between the last two calls
    called_at: float | None = None
    pushed_at: float | None = None
    marks: dict[str, int | None] = dataclasses.field(default_factory=dict)  # by who has pushed


class Server:
    """It has no thread: whoever waits for a round closes it when its time is up.

    Attributes:
        news: Replaced whenever it changes, so that it can be read without a lock.
        books: How many Δs were `applied`, `clipped` among those, and `dropped`.
    """

    def __init__(
        self,
        wait_for: int,
        grace: float | None,
        checkpoint_dir: str | None = None,
        name: str = "",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._wait_for, self._grace, self._clock = wait_for, grace, clock
        self._keeper = Keeper(checkpoint_dir, name)
        # Calls come from training threads, which must not wait for the arithmetic under `_changed`.
        self._changed, self._calls = threading.Condition(), threading.Condition()
        self._members: dict[str, Member] = {}
        self._delays: dict[int, tuple[float, ...]] = {}  # of those that missed too many rounds
        self._centers: list[Center] = []
        self._rounds: list[_Round] = []
        self._next_index, self._started, self._is_restored = 0, False, False
        self.news, self.books = News(), dict.fromkeys(("applied", "clipped", "dropped"), 0)

    def join(self, entry: Entry, centers: list[list[np.ndarray]] | None = None) -> Welcome | None:
        """Returns None if there is no run yet, and `centers` are needed to found one."""
        with self._changed:
            if not self._centers and not self._found(entry, centers):
                return None
            try:
                was_empty = self._admit(entry)
            finally:
                self._forget_if_unborn()
            self._changed.wait_for(lambda: self._started or entry.token not in self._members)
            if entry.token not in self._members:
                self._refuse_twins(entry)
            member = self._member(entry.token)
            updates = [Update(center.version, [], center.leaves()) for center in self._centers]
            if terms.digest(x for update in updates for x in update.leaves or ()) == entry.digest:
                updates = [update._replace(leaves=None) for update in updates]
            for slot, center, update in zip(member.slots, self._centers, updates, strict=True):
                slot.catch_up(center.length_of(update))
            welcome = Welcome(member.index, self.news, updates, was_empty, self._terms)
        try:
            self._keeper.save(self._snapshot)  # so that no index is given out twice
        except BaseException:
            self.leave(entry.token)
            raise
        return welcome

    def call(self, token: str, fragment: int, position: int) -> None:
        """Tells everyone that a round is due, ahead of the Δ, which takes longer to arrive."""
        with self._calls:
            called, pending = list(self.news.called), self._rounds[fragment]
            if token in self.news.members and position > called[fragment]:
                called[fragment] = position
                pending.called_at = (
                    self._clock() if pending.called_at is None else pending.called_at
                )
                self._publish(called=tuple(called))

    def push(self, push: Push) -> None:
        """Adds a Δ to its fragment's next round. A repeated or refused one changes nothing."""
        with self._changed, settings.applied(self._settings):
            try:
                if not self._absorb(push):
                    return
            except Exception:
                self.books["dropped"] += 1
                raise
            self._close_if_due(push.fragment)

    def answer(self, token: str, fragment: int, version: int) -> Answer:
        """Waits for the round that holds the island's Δ. It has the center of `version`."""
        with self._changed, settings.applied(self._settings):
            self._close_if_due(fragment)
            while token in self._rounds[fragment].marks and token in self._members:
                self._changed.wait(self._deadline(fragment) - self._clock())
                self._close_if_due(fragment)
            slot, center = self._member(token).slots[fragment], self._centers[fragment]
            contribution, warning, update = slot.contribution, slot.warning, center.since(version)
            slot.contribution = slot.warning = None
            slot.catch_up(center.length_of(update))
            return Answer(
                update,
                self._rounds[fragment].after,
                self._commits(),
                slot.was_clipped,
                slot.was_dropped,
                contribution,
                center.outer_norm,
                warning or self._keeper.trouble,
            )

    def exchange(self, push: Push, version: int) -> Answer:
        self.push(push)
        return self.answer(push.token, push.fragment, version)

    def listen(self, token: str, serial: int) -> News:
        """Waits a short while for news after `serial`."""
        if member := self._members.get(token):
            member.seen = self._clock()
        with self._calls:
            self._calls.wait_for(lambda: self.news.serial > serial, LISTEN_SECONDS)
            return self.news

    def awaited(self) -> str:
        with self._changed:
            if not self._started:
                return f"wait_for={self._wait_for} islands, with {len(self._members)} here"
            busy = [j for j, pending in enumerate(self._rounds) if pending.marks]
            late = sorted({member.index for j in busy for member in self._missing(j).values()})
            return f"island {' and '.join(map(str, late))}" if late else "the server"

    def leave(self, token: str) -> None:
        """A Δ that it has pushed stays in its round."""
        with self._changed:
            if token not in self._members:
                return
            self._remove([token])
            with settings.applied(self._settings):
                for fragment in range(len(self._rounds)):
                    self._close_if_due(fragment)
            was_last = self._started and not self._members
            self._forget_if_unborn()
        if was_last:
            self._keeper.save(self._snapshot)

    def end(self) -> None:
        with self._changed:
            self._publish(ended=True)
            self._remove(list(self._members))
        if self._started:
            self._keeper.save(self._snapshot)

    def _found(self, entry: Entry, leaves: list[list[np.ndarray]] | None) -> bool:
        if leaves is None and not self._keeper.has_run():
            return False
        plan, site = entry.plan, Site(jax.local_devices(backend="cpu")[0])
        with settings.applied(entry.settings):
            like = jax.tree.map(lambda x: site.describe(x, P()), plan.like)
            parts = Fragments.of(plan.rule, like).split(like)
            centers = [
                Center(plan, jax.tree.map(lambda x: site.describe(x, P()), part), site)
                for part in parts
            ]
            positions = [entry.step] * len(centers)
            if self._keeper.has_run():
                facts = self._keeper.load(centers, entry.terms)
                positions, self.books = facts["positions"], facts["books"]
                self._next_index, self._started, self._is_restored = facts["next_index"], True, True
            else:
                for center, own in zip(centers, leaves or (), strict=True):
                    center.found(own)
        self._plan, self._terms, self._settings = plan, entry.terms, entry.settings
        self._centers, self._rounds = centers, [_Round(position) for position in positions]
        self._founded_at = self._commits()
        self._publish(called=tuple(positions))
        return True

    def _forget_if_unborn(self) -> None:
        """A run that never began binds no one."""
        if not self._started and not self._members:
            self._centers, self._next_index = [], 0

    def _refuse_twins(self, entry: Entry) -> None:
        if any(m.index == entry.island and m.owner != entry.owner for m in self._members.values()):
            raise RuntimeError(
                f"Another island has joined with the state of this one, island {entry.island}. "
                "Give each island its own state, or none."
            )

    def _admit(self, entry: Entry) -> bool:
        """Returns whether the run had been left without members."""
        terms.check_same(entry.terms, self._terms, "the run on this link")
        now, members = self._clock(), self._members
        twins = [token for token, member in members.items() if member.index == entry.island]
        if entry.returns:
            self._refuse_twins(entry)
        elif not self._is_restored and entry.step > max(self.news.called) + self._period():
            raise ValueError(
                f"This island's state is from step {entry.step}, but the run on this link is at "
                f"{max(self.news.called)}, so what it had learned would be lost. Start the run "
                "with the newest state first, or join without state."
            )
        silent = [
            t for t, m in members.items() if m.seen is not None and m.seen < now - _SILENT_SECONDS
        ]
        staying = [member for token, member in members.items() if token not in twins + silent]
        terms.check_weights(self._plan.rule, [entry.weight, *(member.weight for member in staying)])
        self._plan.rule.check(len(staying) + 1, lockstep=True)  # a round may hold all their Δs
        self._remove(twins + silent)
        index = self._next_index if entry.island is None else entry.island
        self._next_index = max(self._next_index, index + 1)
        # A newcomer's link is taken to be like the others', until it has shown otherwise.
        usual = tuple(max(member.delays) for member in staying if member.delays)
        delays = self._delays.pop(index, usual and (statistics.median(usual),))
        member = Member(index, entry.owner, entry.weight, self.news.called, delays)
        member.is_founder = not entry.returns and self._commits() == self._founded_at
        members[entry.token], was_empty = member, self._started and not staying
        self._started |= len(members) >= self._wait_for
        self._publish(members=frozenset(members))
        if self._started:
            for pending in self._rounds:
                if pending.last_called_at is None:
                    pending.last_called_at = now
            self._changed.notify_all()
        return was_empty

    def _absorb(self, push: Push) -> bool:
        member = self._member(push.token)
        if push.fragment not in range(len(self._rounds)):
            raise ValueError(f"This run has no fragment {push.fragment}.")
        slot, pending = member.slots[push.fragment], self._rounds[push.fragment]
        if push.sequence <= slot.sequence:
            return False
        if push.token in pending.marks:
            raise ValueError(f"Island {member.index} has a Δ in this round already.")
        context = self._context(push.position, member.index)
        center = self._centers[push.fragment]
        slot.was_clipped, slot.contribution = center.absorb(push.arrays, member.weight, context)
        self.call(push.token, push.fragment, push.position)
        now, called_at = (
            self._clock(),
            pending.called_at if slot.missed_at is None else slot.missed_at,
        )
        member.answered(0 if called_at is None else now - called_at)
        slot.sequence, slot.misses, slot.missed_at = push.sequence, 0, None
        pending.marks[push.token] = push.mark
        pending.pushed_at = now if pending.pushed_at is None else pending.pushed_at
        self.books["clipped"] += slot.was_clipped
        return True

    def _missing(self, fragment: int) -> dict[str, Member]:
        pending, position = self._rounds[fragment], self.news.called[fragment]
        return {
            token: member
            for token, member in self._members.items()
            if token not in pending.marks
            and (pending.called_at is None or position > member.slots[fragment].excused_until)
        }

    def _deadline(self, fragment: int) -> float:
        pending, members = self._rounds[fragment], self._missing(fragment).values()
        missing = [member for member in members if not member.slots[fragment].is_downloading]
        if pending.pushed_at is None or not missing:
            return np.inf if missing or pending.pushed_at is None else -np.inf
        grace = max(m.allowance() for m in missing) if self._grace is None else self._grace
        if pending.called_at is None:  # those who should call it may be dead
            return pending.pushed_at + 1.5 * pending.interval + grace
        return pending.called_at + grace

    def _close_if_due(self, fragment: int) -> None:
        if (now := self._clock()) < self._deadline(fragment):
            return
        with self._calls:
            closing, missing = self._rounds[fragment], self._missing(fragment)
            position, last = self.news.called[fragment], closing.last_called_at
            self._rounds[fragment] = following = _Round(position, last, closing.interval)
        if closing.called_at is not None and last is not None:
            following.last_called_at, steps = closing.called_at, position - closing.after
            following.interval = (closing.called_at - last) * self._period() / steps
        early = closing.called_at is None or not self._plan.rule.due(position, fragment)
        is_sound = False
        try:
            is_sound = self._centers[fragment].close(self._context(position, 0), early)
        finally:
            self.books["applied" if is_sound else "dropped"] += len(closing.marks)
            warning = advice.about_marks(list(closing.marks.values()))
            for token in closing.marks.keys() & self._members.keys():
                slot = self._members[token].slots[fragment]
                slot.was_dropped, slot.warning = not is_sound, warning
            self._changed.notify_all()
        self._count_misses(
            missing, fragment, now if closing.called_at is None else closing.called_at
        )
        self._keeper.save_soon(self._snapshot)

    def _count_misses(self, missing: dict[str, Member], fragment: int, called_at: float) -> None:
        for token, member in missing.items():
            slot = member.slots[fragment]
            slot.misses += 1
            slot.missed_at = called_at if slot.missed_at is None else slot.missed_at
            if slot.misses == MISSES:
                member.answered(member.allowance())
                self._delays[member.index] = tuple(member.delays)
                self._remove([token])

    def _remove(self, tokens: list[str]) -> None:
        for token in tokens:
            self._members.pop(token, None)
        if tokens:
            self._publish(members=frozenset(self._members))
            self._changed.notify_all()

    def _member(self, token: str) -> Member:
        if token not in self._members:
            raise Absent
        return self._members[token]

    def _publish(self, **changes: object) -> None:
        with self._calls:
            self.news = self.news._replace(serial=self.news.serial + 1, **changes)  # type: ignore[arg-type]
            self._calls.notify_all()

    def _period(self) -> int:
        return self._plan.rule.sync_every or 1

    def _commits(self) -> int:
        return sum(center.version for center in self._centers)

    def _context(self, position: int, index: int) -> Context:
        workers = self._plan.same_as(max(1, len(self._members)))
        return Context(position, index, workers, round=self._commits())

    def _snapshot(self) -> Snapshot:
        with self._changed:
            facts = {
                "terms": self._terms,
                "positions": [pending.after for pending in self._rounds],
                "next_index": self._next_index,
                "books": dict(self.books),
            }
            return Snapshot.of(self._centers, facts)
