"""The public face of an island."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Self

import jax
import optax

from jaxdist.base import arguments, trees
from jaxdist.base.trees import Leaf, Tree
from jaxdist.freezing import Split, thaw
from jaxdist.inspection import codec_figures
from jaxdist.islands import advice, terms
from jaxdist.islands.in_lockstep import InLockstep
from jaxdist.islands.in_rounds import InRounds
from jaxdist.islands.link import Link
from jaxdist.islands.model import Model
from jaxdist.islands.run import Run
from jaxdist.islands.stored import Layout, Stored
from jaxdist.islands.terms import Plan


class Island:
    """Joins a training loop of your own to others, with exchanges that run beside its steps.

        at step t:       send Δ = c − x, and train on
        at step t + τ:   x ← c′ + (x now − x at t)

    Here c′ is the new center, and τ the method's `overlap`. Your step, its optimizer and its
    sharding stay as they are. Use it as a context manager: leaving the block leaves the run.

    Args:
        method: A periodic method without `inner`, with its codec, fragments, overlap and
            `frozen` leaves.
        link: One of `jaxdist.links`.
        weight: This island's share of the mean, in proportion to its batch size. Not its speed: a
            slow island's Δ is shorter already.
        offload: Keeps the center, the outer state and the residual in host memory, and computes
            the exchanges on the CPU.
        timeout: The longest that any call waits, in seconds, before it raises `TimeoutError`.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxdist
        >>> step = jax.jit(lambda w: w - 0.25 * (w - 3))
        >>> method, params = jaxdist.local_sgd(sync_every=10, overlap=2), jnp.zeros(())
        >>> with jaxdist.Island(method, jaxdist.links.Threads()) as island:
        ...     params = island.join(params)
        ...     for _ in range(40):
        ...         params = island.sync(step(params))
        ...     params = island.finish(params)
        >>> round(float(params), 2), island.metrics()["exchanges"]
        (3.0, 4)

    References:
        Douillard et al., Streaming DiLoCo with overlapping communication, 2025.
    """

    def __init__(
        self,
        method: optax.GradientTransformation,
        link: Link,
        *,
        weight: float = 1.0,
        offload: bool = False,
        timeout: float = 600.0,
    ) -> None:
        method, self._mask = thaw(method)
        self._rule, self._codec = terms.rule_and_codec(method)
        if not isinstance(link, Link):
            raise TypeError(
                f"link must be one of jaxdist.links, such as links.Processes(), but got {link!r}."
            )
        self._link, self._offload = link, arguments.instance("offload", offload, bool)
        self._weight = arguments.number_between("weight", weight, 0)
        timeout = arguments.number_between("timeout", timeout, 0, closed="]")
        self._timeout = min(timeout, threading.TIMEOUT_MAX / 2)
        self._run: Run | None = None
        self._active: Run | None = None  # until it finishes, leaves or fails
        self._ended: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._leave()

    def join(self, params: Tree, *, state: Mapping[str, Leaf] | None = None) -> Tree:
        """Enters the run, and returns its center, typed and placed like `params`.

        The first island to join provides the center. Another model, method or codec is refused.

        Args:
            params: The trainable parameters, as the optimizer steps them.
            state: What `state` returned, saved together with `params`, which are then returned as
                they are. On an open link whose run has moved on, the center is returned instead.
        """
        if self._run is not None:
            raise RuntimeError("This Island has joined a run already. Make a new one for another.")
        self._split = Split(self._mask, params)
        given, params = params, self._split.trainable(params)
        model = Model(self._rule, params, self._offload)
        self._link.check(given, model.near)
        base = advice.mark_frozen(self._split.frozen(given))
        plan, leaves = Plan(self._rule, self._codec, model.like, base), model.enter(params)
        model.check_finite(leaves)
        self._layout = Layout(plan, model, self._link.lockstep)
        stored = None if state is None else self._layout.read(state)
        parts, link = (plan, model, self._weight, self._timeout), self._link
        run = InLockstep(*parts, link.channel()) if link.lockstep else InRounds(*parts, link.line())
        try:
            if not run.join(leaves, stored):
                params = model.whole([held.center for held in run.held])
        except BaseException:
            run.leave()
            raise
        self._undoing = advice.Undoing(model.enter(params), len(model.parts))
        self._waiting, self._started = advice.Waiting(), time.perf_counter()
        self._run = self._active = run
        self._latest = self._split.frozen(given)  # a step may donate them, so `sync` follows them
        return self._split.join(params, given)

    def sync(self, params: Tree) -> Tree:
        """Call it after every step, and train on from what it returns.

        Between exchanges that is `params` itself, and no device is touched. It keeps nothing that
        your next step may donate, and may donate `params`.

        Raises:
            FloatingPointError: If an exchange is due and `params` is not finite. Nothing has then
                changed, so you may call again with others, such as `center()`.
        """
        run = self._active or self._refuse("sync")
        if run.step + 1 < run.quiet_until and not run.has_news():
            run.step += 1
            run.taken += 1
        elif (new := self._synced(run, own := self._split.trainable(params))) is not own:
            params = self._split.join(new, params)
        if self._mask is not None:
            self._latest = params
        return params

    def _synced(self, run: Run, params: Tree) -> Tree:
        run.start_call()
        run.quiet_until = (
            0  # until it has advanced: if `params` is refused, the news is still to do
        )
        with self._leaving_on_error():
            sends, moves = run.agenda()
        if not (moves or self._undoing.is_pending):
            run.model.check(params)
            run.advance([])
            return params
        before, count = run.model.enter(params), run.moves
        if sends:
            run.model.check_finite(before)
        if self._undoing.is_pending:
            self._undoing.stepped(before)
        with self._leaving_on_error():
            after = run.advance(before)
        if run.moves == count:
            return params
        self._undoing.moved(before, after, run.taken)
        if self._undoing.is_pending:
            run.quiet_until = 0
        link_seconds = run.figures["link_seconds"]
        self._waiting.observe(time.perf_counter(), run.waited, self._rule.overlap, link_seconds)
        return run.model.leave(after, before, params)

    def finish(self, params: Tree) -> Tree:
        """Makes a closing exchange, leaves the run, and returns the center.

        In lockstep every island must call it after the same step.
        """
        run = self._active or self._refuse("finish")
        own = self._split.trainable(params)
        leaves = run.model.enter(own)
        run.model.check_finite(leaves)
        run.start_call()
        self._ended, waited = time.perf_counter(), run.waited
        with self._leaving_on_error():
            run.close(leaves)
        run.waited = waited  # the figures are about the training
        self._leave()
        self._latest = self._split.frozen(params)
        return self._split.join(run.model.whole([held.center for held in run.held], own), params)

    @property
    def index(self) -> int:
        """A number that no other member has, to seed or split the data with."""
        return self._joined("index").index

    @property
    def step(self) -> int:
        """The run's position, in the fastest island's steps. Bound loops and schedules by it."""
        return self._joined("step").step

    def center(self) -> Tree:
        """Returns the latest center, to evaluate. In lockstep it waits for what is in flight.

        Its frozen leaves are copies of those that `sync` last returned.
        """
        run = self._settled("center")
        frozen = self._split.frozen(self._latest)
        if any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(frozen)):
            raise RuntimeError(
                "Your step has donated the frozen leaves that this island last saw. Call center() "
                "after sync, and before the next step."
            )
        center = run.model.whole([held.center for held in run.held])
        return self._split.join(center, jax.device_put(frozen, may_alias=False))

    def metrics(self) -> dict[str, int | float]:
        """Returns this island's figures, without communicating.

        They are `exchanges`, `bytes_sent`, `bytes_received`, `islands`, `wait_seconds`,
        `utilisation` (the share of the time since `join` not spent waiting in `sync`), and about
        the latest exchange `link_seconds`, `drift` (the norm of this island's Δ) and `outer_norm`
        (that of the center's change). A codec adds its own. An open link adds how many of this
        island's Δs were `clipped` and `dropped`.
        """
        run = self._joined("metrics")
        seconds = (self._ended or time.perf_counter()) - self._started
        feedbacks = [(trees.by_path(held.feedback), 0) for held in run.held if held.feedback]
        return {
            **run.counts,
            "islands": run.islands,
            "wait_seconds": run.waited,
            "utilisation": 1 - run.waited / seconds,
            **{name: float(figure) for name, figure in run.figures.items()},
            **codec_figures(feedbacks),
        }

    def state(self) -> dict[str, jax.Array]:
        """Returns arrays to save with the parameters that `sync` last returned, and give to `join`.

        In lockstep it waits for what is in flight, and includes it.
        """
        run = self._settled("state")
        if self._link.lockstep and self._active is None and run.flights:
            raise RuntimeError(
                "This island left with an exchange unfinished, so it has no state to resume "
                "from. Use the last one that you saved."
            )
        moves = {
            j: (flight.lands_at - run.taken, flight.outcome.move)
            for j, flight in run.flights.items()
            if flight.outcome
        }
        return self._layout.write(Stored(run.step, run.index, run.counts, run.held, moves))

    def abstract_state(self, params: Tree) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shapes, dtypes and shardings of `state`, to restore into before `join`.

        `params` may be `ShapeDtypeStruct`s too.
        """
        model = Model(self._rule, Split(self._mask, params).trainable(params), self._offload)
        plan = Plan(self._rule, self._codec, model.like)
        return Layout(plan, model, self._link.lockstep).abstract()

    def _joined(self, name: str) -> Run:
        return self._run or self._refuse(name)

    def _settled(self, name: str) -> Run:
        if run := self._active:
            run.start_call()
            with self._leaving_on_error():
                run.settle()
        return self._joined(name)

    def _refuse(self, name: str) -> Run:
        if self._run is None:
            raise RuntimeError(f"{name} needs a run. First call params = island.join(params).")
        raise RuntimeError(f"This Island has left its run, so it cannot {name}. Make a new one.")

    @contextlib.contextmanager
    def _leaving_on_error(self) -> Iterator[None]:
        """An exchange that was cut short cannot be taken up again."""
        try:
            yield
        except BaseException:
            self._leave()
            raise

    def _leave(self) -> None:
        run, self._active = self._active, None
        if run is not None:
            self._ended = self._ended or time.perf_counter()
            run.leave()
