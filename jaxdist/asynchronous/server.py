"""The one owner of a rule's center, which absorbs pushes and closes rounds under its lock."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist import exchange, extras
from jaxdist.asynchronous import checks
from jaxdist.asynchronous.roster import Roster
from jaxdist.base import devices, trees
from jaxdist.base.trees import Count, Tree
from jaxdist.clock import set_clock
from jaxdist.codecs import wire
from jaxdist.codecs.base import Codec
from jaxdist.fragments import Fragments
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rows
from jaxdist.staleness import DelayCompensation, StalenessPolicy


class Push(NamedTuple):
    """A message made from `version` of the model, at step `clock` of the run's schedules."""

    worker: int
    step: int
    version: int
    message: Tree
    fragment: int = 0
    clock: int | None = None
    early: bool = False  # a closing exchange, for which the fragment is not due
    value: float | None = None  # the worker's loss


class Reply(NamedTuple):
    """What a push earns. Only a periodic rule's worker gets a center and its contribution."""

    accepted: bool
    version: int
    center: Tree = None
    contribution: Tree = None


class _Part(NamedTuple):
    """A fragment and its open round: the `total` of `count` pushes with factors of `weight`."""

    center: Tree
    shared: Tree
    total: Tree = None
    count: int = 0  # type: ignore[assignment]
    weight: float = 0.0
    members: frozenset[int] = frozenset()
    values: tuple[float, ...] = ()

    def extra(self) -> dict[str, float]:
        return {"value": sum(self.values) / len(self.values)} if self.values else {}

    def stored_round(self, workers: int) -> dict[str, Tree]:
        """As shares of a full round, which hold for any number of workers."""
        total = self.total if self.count else trees.wide_zeros(self.center)
        return {"mean": trees.divide(total, workers), "share": jnp.float32(self.count / workers)}

    def with_round(self, stored: dict[str, Tree], workers: int) -> "_Part":
        if not stored["share"]:
            return self
        count = max(1, round(float(stored["share"]) * workers))
        return self._replace(total=trees.scale(stored["mean"], workers), count=count, weight=count)


class Server(Roster):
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
        self._rule, self._policy, self._device = rule, policy, devices.device_for(0)
        self._periodic = rule.sync_every is not None
        self._like = devices.shapes_of(params)
        self._fragments = Fragments.of(rule, params)
        self._likes = self._fragments.split(self._like)
        center = devices.copy_to(params, self._device)
        self._parts = [
            _Part(part, devices.copy_to(rule.init_shared(part), self._device))
            for part in self._fragments.split(trees.widen(center) if self._periodic else center)
        ]
        self._clock: int | None = None
        self._pulled: dict[int, tuple[int, Tree]] = {}
        correction = policy.compensation
        self._correct = isinstance(correction, DelayCompensation) and jax.jit(correction.correct)
        self._look_up = look_up and jax.jit(look_up)
        self._decode = codec and jax.jit(
            lambda words, j: wire.decode(codec, words, self._likes[j]), static_argnums=1
        )
        self._absorb = functools.partial(exchange.absorb, rule)
        self._compiled_absorb: Callable[..., Tree] = jax.jit(self._absorb)
        self._interim = jax.jit(lambda *args: rule.interim(*args))
        self._close = jax.jit(
            self._stepped, donate_argnums=(0, 1) if look_up else 0, static_argnums=7
        )

    def pull(self, worker: int, *request: Tree) -> tuple[Tree, int]:
        with self.lock:
            view = self._center()
            if self._look_up:
                view = self._look_up(view, *devices.to_device(request, self._device))
            if self._correct:
                self._pulled[worker] = self.version, view
            self.bytes_received += trees.nbytes(view)
            return view, self.version

    def push(self, push: Push) -> Reply:
        message = push.message
        if self._decode:
            message = self._decode(devices.to_device(message, self._device), push.fragment)
        message = checks.checked("the push", message, self._likes[push.fragment], self._device)
        with self.lock:
            if (staleness := self.version - push.version) < 0:
                raise ValueError(
                    f"A push has version {push.version}, but the parameters are only at "
                    f"{self.version}. Pass the version that pull returned."
                )
            reply = Reply(False, self.version)
            if factor := self._policy.factor(staleness):
                reply = self._take(push._replace(message=message), factor)
            self.dropped += not reply.accepted
            self.pushes[push.worker] += 1
            self.staleness[staleness] += 1
            self.bytes_sent += trees.nbytes(push.message)
            self.bytes_received += trees.nbytes((reply.center, reply.contribution))
            self.lock.notify_all()
            return reply

    def _take(self, push: Push, factor: float) -> Reply:
        part, message, meets = self._parts[push.fragment], push.message, self._rule.meets
        self.latest_step, self._clock = push.step, None if self._periodic else push.clock
        part = part if push.value is None else part._replace(values=(*part.values, push.value))
        context = Context(push.step, push.worker, self.workers, round=self.version)
        if self._correct:
            if tables := rows.sparse_paths(message):
                raise ValueError(f"dc_asgd cannot correct the RowSparse {tables[0]}. Use a factor.")
            message = self._correct(message, self._params_at(push), part.center)
        weight = None if factor == 1 else factor
        # A lone push that meets nothing is the total as it is, and a compiled call would copy it.
        absorb = self._compiled_absorb if meets or weight or part.count else self._absorb
        if push.early and self._rule.commits_early:  # it has no part in the open round
            total, contribution = absorb(part.center, None, message, weight, context)
            closed = self._closed(part._replace(total=total, count=1, weight=factor), early=True)
            part = part._replace(center=closed.center, shared=closed.shared)
        else:
            total, contribution = absorb(part.center, part.total, message, weight, context)
            part = self._joined(part, total, push.worker, factor, context)
        self._parts[push.fragment] = part
        if not self._periodic:
            return Reply(True, self.version)
        center = self._interim(part.center, part.total, context) if part.count else part.center
        return Reply(True, self.version, center, contribution if meets else None)

    def _joined(
        self, part: _Part, total: Tree, worker: int, factor: float, context: Context
    ) -> _Part:
        members = part.members | {worker}
        part = part._replace(
            total=total, count=part.count + 1, weight=part.weight + factor, members=members
        )
        if self._is_full(part):
            return self._closed(part)
        if rows.sparse_paths(total):  # refuse now what the optimizer would refuse later
            context = replace(context, extra=part.extra())
            self._close.eval_shape(
                part.shared, part.center, total, 1, 1.0, self._clock, context, False
            )
        return part

    def _params_at(self, push: Push) -> Tree:
        version, params = self._pulled.get(push.worker, (None, None))
        if version != push.version:
            raise ValueError(
                f"dc_asgd needs the parameters at version {push.version}, but that is not what "
                f"worker {push.worker} last pulled. Push with the version of its latest pull."
            )
        return params

    def _is_full(self, part: _Part) -> bool:
        if self._rule.commits_in_rounds:
            return part.count >= self.workers
        return len(part.members) >= self._policy.quorum or self.live <= part.members

    def _closed(self, part: _Part, early: bool = False) -> _Part:
        # A round that the end of the run cuts short counts its missing pushes as zeros.
        count = self.workers if self._rule.commits_in_rounds else part.count
        factor = None if part.weight == part.count else part.weight / part.count
        context = Context(self.latest_step, 0, self.workers, part.extra(), self.version)
        shared, center = self._close(
            part.shared, part.center, part.total, count, factor, self._clock, context, early
        )
        self.version += 1
        return _Part(center, shared)

    def _stepped(
        self,
        shared: Tree,
        center: Tree,
        total: Tree,
        count: Count,
        factor: float | None,
        clock: Count | None,
        context: Context,
        early: bool,
    ) -> tuple[Tree, Tree]:
        shared, late = set_clock(shared, clock), {"mean_weight": factor, "scale": factor}
        close = functools.partial(exchange.close, self._rule, center, shared, total, count)
        change, shared = extras.offering(
            context.extra, lambda extra: close(replace(context, extra=extra), early=early, **late)
        )
        # In the arguments' order, or jit gives a donated moment's buffer to the parameters.
        return shared, optax.apply_updates(center, change)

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
            return devices.copy_to(trees.keep_dtypes(self._center(), self._like), self._device)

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
            return devices.copy_to(arrays, self._device)

    def load_arrays(self, arrays: dict[str, Tree]) -> None:
        arrays = devices.copy_to(arrays, self._device)
        with self.lock:
            self._parts = list(
                map(_Part, self._fragments.split(arrays["center"]), arrays["shared"])
            )
            for j, saved in enumerate(arrays.get("rounds", ())):
                self._parts[j] = self._parts[j].with_round(saved, self.workers)
