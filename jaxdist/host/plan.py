"""Taking an optimizer apart for the protocols that are not lockstep."""

import dataclasses
import functools
from typing import Any

import jax
import optax

from jaxdist import trees
from jaxdist.algorithms.accumulate import Accumulate
from jaxdist.algorithms.synchronous import Synchronous
from jaxdist.algorithms.wrapper import Wrapper
from jaxdist.codecs.base import Codec
from jaxdist.host import intake
from jaxdist.host.replica import Arithmetic
from jaxdist.host.server import Server
from jaxdist.job import Job
from jaxdist.lockstep import Lockstep, driver_of
from jaxdist.rule import Rule
from jaxdist.staleness import DelayCompensation, StalenessPolicy
from jaxdist.state import find_states
from jaxdist.trees import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """A job, with its optimizer as a rule and a codec behind `wrappers`, outermost first."""

    job: Job
    workers: int
    policy: StalenessPolicy
    rule: Rule
    codec: Codec | None
    wrappers: tuple[Wrapper, ...]

    @classmethod
    def of(cls, job: Job, workers: int, policy: StalenessPolicy) -> "Plan":
        wrappers, driver = [], driver_of(job.optimizer)
        while isinstance(driver, Wrapper):
            wrappers.append(driver)
            driver = driver_of(driver.tx)
        states = find_states(jax.eval_shape(job.optimizer.init, job.params))
        if not isinstance(driver, Lockstep) or len(states) > len(wrappers) + 1:
            raise ValueError(
                f"The optimizer has {states[-1].method} inside another transformation, which only "
                "protocol='synchronous' can run. Make one jaxdist method outermost, with clipping "
                "and the like in its inner optimizer."
            )
        if driver.codec is not None:
            intake.check_codec(driver.codec)
        codec: Any = driver.codec
        plan = cls(job, workers, policy, driver.rule, codec, tuple(wrappers))
        plan._check()
        return plan

    def _check(self) -> None:
        rule, policy = self.rule, self.policy
        rule.check(self.workers, lockstep=False)
        if rule.warmup_steps:
            raise ValueError(
                f"warmup_steps={rule.warmup_steps} is lockstep training. Set it to 0, and warm up "
                "first in a call to fit with protocol='synchronous'."
            )
        if rule.sync_every is not None and policy != StalenessPolicy(max_lead=policy.max_lead):
            raise ValueError(
                f"{rule.name} has its own way to merge late workers, and dropping or reweighting "
                "their exchanges would break it. Of a policy it takes only max_lead."
            )
        if isinstance(policy.compensation, DelayCompensation) and (
            self.job.tables is not None or not isinstance(rule, Synchronous)
        ):
            raise ValueError(
                "dc_asgd corrects dense gradients, so it needs a plain or synchronous optimizer "
                "and no tables. Use a factor, such as staleness.inverse."
            )

    @property
    def pulls_rows(self) -> bool:
        return self.job.tables is not None and self.rule.sync_every is None

    def server(self) -> Server:
        look_up = self.job.look_up if self.pulls_rows else None
        return Server(
            self.rule, self.job.params, self.workers, self.policy, codec=self.codec, look_up=look_up
        )

    @functools.cached_property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.rule, self.codec, self.job.params, self.workers)

    @functools.cached_property
    def loss_and_grads(self) -> Any:
        return jax.jit(self.job.loss_and_rows if self.pulls_rows else self.job.loss_and_grads)


class Gates:
    """One worker's `accumulate` and `skip_nonfinite`, which its gradients pass through."""

    def __init__(self, wrappers: tuple[Wrapper, ...], params: Tree) -> None:
        alone = optax.with_extra_args_support(optax.identity())
        self._windows = [
            Accumulate(alone, (), w.every) if isinstance(w, Accumulate) else None for w in wrappers
        ]
        self._updates = [window and jax.jit(window.update) for window in self._windows]
        self.states: list[Any] = [window and window.init(params) for window in self._windows]
        self.batches_a_step, self.skipped = 1, 0
        for window in filter(None, self._windows):
            self.batches_a_step *= window.every

    def feed(self, grads: Tree, start: int = 0) -> tuple[Tree] | tuple[()]:
        """The gradients to step on, if any come out."""
        for i, update in list(enumerate(self._updates))[start:]:
            if update:
                grads, self.states[i] = update(grads, self.states[i])
                if self.states[i].held:
                    return ()
            elif not intake.is_finite(grads):
                self.skipped += 1
                return ()
        return (grads,)

    def drain(self) -> tuple[Tree] | tuple[()]:
        """Closes the open windows early."""
        for i, window in enumerate(self._windows):
            if window and (state := self.states[i]).held:
                self.states[i] = window.init(state.total)
                if grads := self.feed(trees.divide(state.total, state.held), i + 1):
                    return grads
        return ()
