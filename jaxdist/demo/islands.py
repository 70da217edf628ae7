"""Training the demo's model on islands that are slow, die or come late."""

import concurrent.futures
import dataclasses
import functools
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax

import jaxdist
from jaxdist.base.trees import Tree
from jaxdist.data import batch_source
from jaxdist.demo import methods, model
from jaxdist.demo.run import BATCH_SIZE, held_out_loss
from jaxdist.demo.straggler import STEP_SECONDS, paced
from jaxdist.demo.text import Corpus

PERIOD, OVERLAP = 50, 5


class Machine(NamedTuple):
    """It starts, and dies without a word, when the run has reached these steps.

    It starts from the optimizer state that the machine numbered `resumes` last saved, if any.
    """

    speed: float = 1.0
    starts_at: int = 0
    dies_at: int | None = None
    resumes: int | None = None


class Moment(NamedTuple):
    seconds: float
    step: int
    islands: int
    loss: float


@dataclasses.dataclass
class Story:
    """The center's held-out loss along the way, what happened when, and the batches of all."""

    moments: list[Moment] = dataclasses.field(default_factory=list)
    events: list[tuple[float, str]] = dataclasses.field(default_factory=list)
    batches: int = 0


def mishaps(workers: int, steps: int, slowdown: float) -> list[Machine]:
    """A straggler, a death and a late joiner, beside at least one island that is spared."""
    unlucky = [Machine(dies_at=steps // 4), Machine(1 / slowdown)]
    return [*[Machine()] * max(1, workers - 2), *unlucky, Machine(starts_at=steps // 2)]


def train(
    corpus: Corpus, machines: Sequence[Machine], *, steps: int, seed: int = 0, points: int = 1
) -> Story:
    """Each machine is a thread, whose waits for its batches stand for work on its own hardware."""
    run = _Run(corpus, machines, steps, seed, max(1, steps // points))
    with concurrent.futures.ThreadPoolExecutor(len(machines)) as pool:
        try:
            lives = [pool.submit(run.live, number) for number in range(len(machines))]
            for life in concurrent.futures.as_completed(lives):
                life.result()
        finally:
            run.advance(steps, is_cut_short=True)
    for (seconds, step, islands), center in run.kept:
        loss = float(held_out_loss(center, corpus.held_out))
        run.story.moments.append(Moment(seconds, step, islands, loss))
    return run.story


@functools.partial(jax.jit, static_argnums=0)
def _step(steps: int, params: Tree, moments: Tree, batch: Tree, position: int) -> Tree:
    """The rate follows the run's position, which a slow or late island's own count does not."""
    updates, moments = optax.scale_by_adam().update(jax.grad(model.loss)(params, batch), moments)
    return optax.tree.add_scale(params, -methods.schedule(steps)(position), updates), moments


class _Run:
    def __init__(
        self, corpus: Corpus, machines: Sequence[Machine], steps: int, seed: int, every: int
    ) -> None:
        self._machines, self._steps, self._every = machines, steps, every
        self._params = model.init(jax.random.key(seed), corpus.symbols)
        self._saved: dict[int | None, Tree] = {None: optax.scale_by_adam().init(self._params)}
        self._batches = batch_source(corpus.train, len(machines), BATCH_SIZE, seed)
        self._link = jaxdist.links.Threads(wait_for=sum(not m.starts_at for m in machines))
        self._method = jaxdist.diloco(
            sync_every=PERIOD, overlap=OVERLAP, outer_learning_rate=1.0, outer_momentum=0.6
        )
        self._changed, self._position, self._is_cut_short = threading.Condition(), 0, False
        self.story = Story()
        self.kept: list[tuple[tuple[float, int, int], Tree]] = []
        _step(steps, self._params, self._saved[None], next(iter(self._batches(0, 0))), 0)
        self._start = time.perf_counter()

    def live(self, number: int) -> None:
        """The first machine must outlive the others: it keeps the story."""
        machine = self._machines[number]
        self._wait_for(machine.starts_at)
        if self._position >= self._steps:
            return
        moments = self._saved[number] = self._saved[machine.resumes]
        with jaxdist.Island(self._method, self._link) as island:
            params = island.join(self._params)
            if machine.starts_at:
                self._note(f"island {island.index} joins")
            elif machine.speed < 1:
                self._note(f"island {island.index} is {1 / machine.speed:g}× slower")
            for batch in paced(self._batches, 1, STEP_SECONDS / machine.speed)(number, 0):
                if island.step >= self._steps or self._is_cut_short:
                    break
                if machine.dies_at is not None and island.step >= machine.dies_at:
                    self._note(f"island {island.index} dies")
                    return self._wait_for(self._steps)  # leaving the block would tell the others
                params, moments = _step(self._steps, params, moments, batch, island.step)
                params = island.sync(params)
                if moments.count % PERIOD == 0:
                    self._saved[number] = moments
                self.advance(island.step, batches=1)
                if number == 0 and self._every * (len(self.kept) + 1) <= island.step < self._steps:
                    self._keep(island, island.metrics()["islands"])
            islands = island.metrics()["islands"]
            island.finish(params)
            if number == 0:
                self._keep(island, islands)

    def advance(self, position: int, batches: int = 0, is_cut_short: bool = False) -> None:
        with self._changed:
            self._position = max(self._position, position)
            self._is_cut_short |= is_cut_short
            self.story.batches += batches
            self._changed.notify_all()

    def _wait_for(self, position: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._position >= position)

    def _note(self, event: str) -> None:
        self.story.events.append((time.perf_counter() - self._start, event))

    def _keep(self, island: jaxdist.Island, islands: float) -> None:
        when = time.perf_counter() - self._start, island.step, int(islands)
        self.kept.append((when, island.center()))
