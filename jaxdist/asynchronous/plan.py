"""Taking an optimizer apart for the protocols that are not lockstep."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax

from jaxdist.asynchronous import checks
from jaxdist.asynchronous.replica import Compiled
from jaxdist.asynchronous.server import Server
from jaxdist.base import counters
from jaxdist.base.trees import Json, Tree
from jaxdist.codecs.base import Codec
from jaxdist.job import Job, Outcome
from jaxdist.lockstep.transformation import Lockstep, driver_of
from jaxdist.lockstep.wrapper import Wrapper
from jaxdist.rule import Rule
from jaxdist.staleness import DelayCompensation, StalenessPolicy
from jaxdist.state import RuleState, find_states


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
        codec = None if driver.codec is None else checks.host_codec(driver.codec)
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
        if rule.overlap:
            raise ValueError(
                f"overlap={rule.overlap} counts steps in lockstep, and here no worker waits for "
                "another anyway. Set it to 0, or use protocol='synchronous'."
            )
        if rule.sync_every is not None and policy != StalenessPolicy(max_lead=policy.max_lead):
            raise ValueError(
                f"{rule.name} has its own way to merge late workers, and dropping or reweighting "
                "their exchanges would break it. Of a policy it takes only max_lead."
            )
        if isinstance(policy.compensation, DelayCompensation) and (
            self.job.tables is not None or not rule.sends_gradients
        ):
            raise ValueError(
                "dc_asgd corrects dense gradients, so it needs a plain or synchronous optimizer "
                "and no tables. Use a factor, such as staleness.inverse."
            )

    @property
    def batches_a_step(self) -> int:
        return math.prod(wrapper.every or 1 for wrapper in self.wrappers)

    @property
    def pulls_rows(self) -> bool:
        return self.job.tables is not None and self.rule.sync_every is None

    @property
    def carried(self) -> RuleState | None:
        """The rule's state in the job's `opt_state`, if it has one."""
        state = self.job.opt_state
        return state and functools.reduce(lambda state, _: state.inner, self.wrappers, state)

    def server(self) -> Server:
        look_up = self.job.look_up if self.pulls_rows else None
        server = Server(
            self.rule, self.job.params, self.workers, self.policy, codec=self.codec, look_up=look_up
        )
        if given := self.carried:
            center = self.job.params if given.center is None else given.center
            server.load_arrays({"center": center, "shared": given.shared})
            server.load_books(self.carried_books())
        return server

    def carried_books(self) -> Json:
        assert self.carried is not None
        exchanges, sent, received = map(counters.read, jax.device_get(self.carried.traffic))
        return {
            "version": exchanges * (1 if self.rule.commits_in_rounds else self.workers),
            "bytes_sent": sent * self.workers,
            "bytes_received": received * self.workers,
            "pushes": [exchanges] * self.workers,
            "staleness": [],
        }

    @functools.cached_property
    def compiled(self) -> Compiled:
        return Compiled(self.rule, self.codec, self.job.params, self.workers)

    @functools.cached_property
    def loss_and_grads(self) -> Callable[..., tuple[Outcome, Tree]]:
        method: Callable[..., Tree] = Job.loss_and_rows if self.pulls_rows else Job.loss_and_grads
        return jax.jit(lambda frozen, *request: method(self.job.with_frozen(frozen), *request))
