"""The driver that gives a rule's shared state one owner, and runs each exchange atomically."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist import trees
from jaxdist.codecs import wire
from jaxdist.codecs.base import Codec
from jaxdist.fragments import Fragments
from jaxdist.host import intake
from jaxdist.host.clock import set_clock
from jaxdist.host.hub import Hub
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rows
from jaxdist.staleness import DelayCompensation, StalenessPolicy
from jaxdist.trees import Tree


class Reply(NamedTuple):
    """What a push earns. Only a periodic rule's worker gets a center and its contribution."""

    accepted: bool
    version: int
    center: Tree = None
    contribution: Tree = None


@dataclasses.dataclass(frozen=True)
class _Part:
    """A fragment and its open round: the `total` of `count` pushes with factors of `weight`."""

    center: Tree
    shared: Tree
    total: Tree = None
    count: int = 0
    weight: float = 0.0
    members: frozenset[int] = frozenset()

    def joined_by(self, worker: int, contribution: Tree, factor: float) -> "_Part":
        alone = factor == 1 and not self.count
        total = contribution if alone else _add(self.total, contribution, factor)
        members = self.members | {worker}
        return _Part(self.center, self.shared, total, self.count + 1, self.weight + factor, members)

    def stored_round(self, workers: int) -> dict[str, Tree]:
        """As shares of a full round, which hold for any number of workers."""
        total = self.total if self.count else trees.wide_zeros(self.center)
        return {"mean": trees.divide(total, workers), "share": jnp.float32(self.count / workers)}

    def with_round(self, stored: dict[str, Tree], workers: int) -> "_Part":
        if not stored["share"]:
            return self
        count = max(1, round(float(stored["share"]) * workers))
        return _Part(self.center, self.shared, trees.scale(stored["mean"], workers), count, count)


class Server(Hub):
    """Holds the center of `rule`.

    With `look_up`, pulls return `look_up(params, *request)` and never the model itself, which
    lets tables be updated in place.
    """

    def __init__(
        self,
        rule: Rule,
        params: Tree,
        workers: int,
        policy: StalenessPolicy,
        *,
        codec: Codec | None = None,
        look_up: Callable[..., Tree] | None = None,
    ) -> None:
        super().__init__(workers, policy.max_lead)
        if policy.quorum > workers:
            raise ValueError(
                f"quorum={policy.quorum} cannot be met by {workers} workers. Lower it."
            )
        self._rule, self._policy, self._device = rule, policy, intake.device_for(0)
        self._periodic = rule.sync_every is not None
        self._like = intake.shapes_of(params)
        self._fragments = Fragments(params, rule.fragments)
        self._likes = self._fragments.split(self._like)
        center = intake.copy_to(params, self._device)
        self._parts = [
            _Part(part, intake.copy_to(rule.init_shared(part), self._device))
            for part in self._fragments.split(trees.widen(center) if self._periodic else center)
        ]
        self._clock: int | None = None
        self._pulled: dict[int, tuple[int, Tree]] = {}
        self._corrects = isinstance(policy.compensation, DelayCompensation)
        self._look_up = look_up and jax.jit(look_up)
        self._decode = codec and jax.jit(
            lambda words, fragment: wire.decode(codec, words, self._likes[fragment]),
            static_argnums=1,
        )
        self._meet = jax.jit(self._contribution)
        self._interim = jax.jit(lambda c, total: rule.interim(c, total, self._context(0, None)))
        self._commit = jax.jit(self._stepped, donate_argnums=(0, 1) if look_up else 0)

    def pull(self, worker: int, *request: Any) -> tuple[Tree, int]:
        with self.lock:
            view = self._center()
            if self._look_up:
                view = self._look_up(view, *intake.to_device(request, self._device))
            if self._corrects:
                self._pulled[worker] = self.version, view
            self.bytes_received += trees.nbytes(view)
            return view, self.version

    def push(
        self, worker: int, fragment: int, message: Tree, version: int, clock: int | None
    ) -> Reply:
        sent = message
        if self._decode:
            message = self._decode(intake.to_device(message, self._device), fragment)
        message = intake.checked("the push", message, self._likes[fragment], self._device)
        with self.lock:
            staleness = self.staleness_of(version)
            reply = Reply(False, self.version)
            if factor := self._policy.factor(staleness):
                self._clock = None if self._periodic else clock
                reply = self._take(worker, fragment, message, version, factor)
            self.dropped += not reply.accepted
            self.count_push(worker, staleness, sent)
            self.bytes_received += trees.nbytes((reply.center, reply.contribution))
            return reply

    def _take(
        self, worker: int, fragment: int, message: Tree, version: int, factor: float
    ) -> Reply:
        part, contribution = self._parts[fragment], message
        meets = type(self._rule).meet is not Rule.meet
        if meets or self._corrects:
            then = self._params_at(worker, version) if self._corrects else None
            contribution = self._meet(
                part.center, message, then, self._context(worker, self._clock).step, worker
            )
        part = part.joined_by(worker, contribution, factor)
        if self._is_full(part):
            part = self._closed(part)
        elif rows.sparse_paths(part.total):  # refuse now what the optimizer would refuse later
            self._commit.eval_shape(part.shared, part.center, part.total, 1, 1.0, self._clock, 1)
        self._parts[fragment] = part
        if not self._periodic:
            return Reply(True, self.version)
        center = self._interim(part.center, part.total) if part.count else part.center
        return Reply(True, self.version, center, contribution if meets else None)

    def _params_at(self, worker: int, version: int) -> Tree:
        if self._pulled.get(worker, (None,))[0] != version:
            raise ValueError(
                f"dc_asgd needs the parameters at version {version}, but that is not what worker "
                f"{worker} last pulled. Push with the version of the worker's latest pull."
            )
        return self._pulled[worker][1]

    def _is_full(self, part: _Part) -> bool:
        if self._rule.commits_in_rounds:
            return part.count >= self.workers
        return len(part.members) >= self._policy.quorum or self.live <= part.members

    def _closed(self, part: _Part) -> _Part:
        # A round that the end of the run cuts short counts its missing pushes as zeros.
        count = self.workers if self._rule.commits_in_rounds else part.count
        factor = None if part.weight == part.count else part.weight / part.count
        step = self._context(0, self._clock).step
        shared, center = self._commit(
            part.shared, part.center, part.total, count, factor, self._clock, step
        )
        self.version += 1
        return _Part(center, shared)

    def _context(self, worker: Any, clock: int | None) -> Context:
        return Context(1 + (self.version if clock is None else clock), worker, self.workers)

    def _contribution(
        self, center: Tree, message: Tree, then: Tree, step: Any, worker: Any
    ) -> Tree:
        if isinstance(correction := self._policy.compensation, DelayCompensation):
            if tables := rows.sparse_paths(message):
                raise ValueError(f"dc_asgd cannot correct the RowSparse {tables[0]}. Use a factor.")
            message = correction.at(correction.line(message, then), center)
        return self._rule.meet(center, message, Context(step, worker, self.workers))

    def _stepped(
        self,
        shared: Tree,
        center: Tree,
        total: Tree,
        count: Any,
        factor: Any,
        clock: Any,
        step: Any,
    ) -> tuple[Tree, Tree]:
        total = trees.widen(total) if factor is None else trees.divide(trees.widen(total), factor)
        context = Context(step, 0, self.workers)
        change, new = self._rule.commit(set_clock(shared, clock), center, total, count, context)
        change = change if factor is None else trees.scale(change, factor)
        # In the arguments' order, or jit gives a donated moment's buffer to the parameters.
        return trees.keep_dtypes(new, shared), optax.apply_updates(center, change)

    def holds_push_of(self, worker: int) -> bool:
        return not self._rule.commits_in_rounds and worker in self._parts[0].members

    def leave(self, worker: int) -> None:
        with self.lock:
            super().leave(worker)
            self._pulled.pop(worker, None)
            self._parts = [
                self._closed(p) if p.count and self._is_full(p) else p for p in self._parts
            ]

    def settle(self) -> None:
        with self.lock:
            self._parts = [self._closed(part) if part.count else part for part in self._parts]

    def _center(self) -> Tree:
        if len(self._parts) == 1:
            return self._parts[0].center
        return self._fragments.join([part.center for part in self._parts])

    def model(self) -> Tree:
        with self.lock:
            return intake.copy_to(trees.keep_dtypes(self._center(), self._like), self._device)

    def arrays(self) -> dict[str, Tree]:
        with self.lock:
            if not self._rule.commits_in_rounds:
                self.settle()  # a quorum's rows have no fixed shape to store
                self.lock.notify_all()
            arrays = {
                "center": self._center(),
                "shared": tuple(part.shared for part in self._parts),
            }
            if self._rule.commits_in_rounds:
                arrays["rounds"] = [part.stored_round(self.workers) for part in self._parts]
            return intake.copy_to(arrays, self._device)

    def load_arrays(self, arrays: dict[str, Tree]) -> None:
        arrays = intake.copy_to(arrays, self._device)
        with self.lock:
            self._parts = list(
                map(_Part, self._fragments.split(arrays["center"]), arrays["shared"])
            )
            for j, saved in enumerate(arrays.get("rounds", ())):
                self._parts[j] = self._parts[j].with_round(saved, self.workers)


@jax.jit
def _add(total: Tree, contribution: Tree, factor: float) -> Tree:
    def add(old: Any, new: Any) -> Any:
        if rows.is_deferred(old) and rows.is_deferred(new):
            return rows.concatenate([old, new])
        return new + old if rows.is_deferred(old) else old + new

    weighted = trees.scale(trees.widen(contribution), factor)
    if total is None:
        return weighted
    return jax.tree.map(add, trees.widen(total), weighted, is_leaf=rows.is_deferred)
