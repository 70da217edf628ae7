"""Making optax's schedules follow the run's clock, total steps ÷ workers, not their own count."""

import jax
import jax.numpy as jnp
import optax

from jaxdist.base.trees import Count, Tree

# By name, since optax does not export them all. Adam's count, for bias correction, is not one.
_SCHEDULE_STATES = {
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "ScaleByScheduleState",
    "WeightDecaySchedule",
    "WrappedScheduleState",
}
# These step what they wrap on some steps only, so its count is not the run's.
SKIPPING = (
    optax.ConditionallyMaskState,
    optax.ConditionallyTransformState,
    optax.MultiStepsState,
    optax.contrib.SAMState,
)


def _is_schedule(node: object) -> bool:
    return type(node).__name__ in _SCHEDULE_STATES


def set_clock(state: Tree, clock: Count | None) -> Tree:
    """`state` with every schedule at step `clock`; as it is, if that is None."""

    def visit(node: Tree) -> Tree:
        if isinstance(node, SKIPPING) and any(
            map(_is_schedule, jax.tree.leaves(node, is_leaf=_is_schedule))
        ):
            raise ValueError(
                f"A schedule inside optax's {type(node).__name__.removesuffix('State')} counts "
                "only some steps, so it cannot follow the run's clock outside lockstep. Move it "
                "out, as a scale_by_schedule after it; for MultiSteps, use jaxdist.accumulate."
            )
        if not _is_schedule(node):
            return node
        timed = type(node)(*set_clock(tuple(node), clock))
        return timed._replace(count=jnp.asarray(clock, node.count.dtype))

    def stops(node: object) -> bool:
        return _is_schedule(node) or isinstance(node, SKIPPING)

    return state if clock is None else jax.tree.map(visit, state, is_leaf=stops)
