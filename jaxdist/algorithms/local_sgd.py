"""Local SGD and DiLoCo: workers train alone, then an outer optimizer merges their progress."""

import jax
import optax

from jaxdist.algorithms.local_optimizer import LocalOptimizerRule
from jaxdist.base import arguments, trees
from jaxdist.base.collectives import DEFAULT_AXIS, AxisName
from jaxdist.base.trees import Count, Tree
from jaxdist.codecs.summing import AnyCodec
from jaxdist.freezing import Frozen
from jaxdist.lockstep.transformation import from_rule
from jaxdist.rule import Context


class LocalSGD(LocalOptimizerRule):
    # Δ = mean(c − (x + u));  c ← c + outer(Δ);  x ← c
    name = "local_sgd"
    commits_in_rounds = True

    def __init__(
        self,
        inner: optax.GradientTransformation | None,
        outer: optax.GradientTransformation,
        *,
        sync_every: int,
        warmup_steps: int,
        fragments: int,
        split_leaves: bool,
        overlap: int,
    ) -> None:
        super().__init__(inner)
        if inner is None and warmup_steps:
            raise ValueError(
                "warmup_steps shares gradients, but without inner this sees only updates. Pass the "
                "optimizer as inner."
            )
        self.outer = arguments.transformation("outer", outer)
        self.sync_every = arguments.whole_number("sync_every", sync_every)
        self.warmup_steps, self.overlap = warmup_steps, overlap
        self.fragments, self.split_leaves = fragments, split_leaves

    def init_shared(self, center: Tree) -> Tree:
        return self.outer.init(center)

    def send(self, params: Tree, update: Tree, anchor: Tree, context: Context) -> Tree:
        # The worker set out from the center as its dtype has it. The difference is not progress.
        start = trees.rounded_like(anchor, params)
        return jax.tree.map(lambda c, x, u: (c - x) - u, start, params, update)

    def commit(
        self, shared: Tree, center: Tree, total: Tree, count: Count, context: Context
    ) -> tuple[Tree, Tree]:
        return self.outer.update(trees.divide(total, count), shared, center)

    def commit_early(
        self, shared: Tree, center: Tree, total: Tree, count: Count, context: Context
    ) -> tuple[Tree, Tree]:
        # A part of a period has not earned a whole period's momentum.
        return trees.divide(total, -count), shared

    def receive(
        self, params: Tree, update: Tree, contribution: Tree, center: Tree, context: Context
    ) -> Tree:
        return trees.subtract(trees.rounded_like(center, params), params)

    def interim(self, center: Tree, total: Tree, context: Context) -> Tree:
        return trees.subtract(center, trees.divide(total, context.workers))


class DiLoCo(LocalSGD):
    name = "diloco"


def local_sgd(
    inner: optax.GradientTransformation | None = None,
    *,
    sync_every: int,
    outer: optax.GradientTransformation | None = None,
    warmup_steps: int = 0,
    fragments: int = 1,
    split_leaves: bool = False,
    overlap: int = 0,
    codec: AnyCodec | None = None,
    frozen: Frozen | None = None,
    axis_name: AxisName = DEFAULT_AXIS,
) -> optax.GradientTransformationExtraArgs:
    """Lets each worker run `inner` alone, and merges their parameters every `sync_every` steps.

        every step:    x ← x + inner(g)
        an exchange:   c ← c + outer(mean(c − x));   x ← c

    On an exchange step `outer` takes the workers' mean distance from the center as its gradient,
    and every worker moves to the new center.

    Args:
        inner: Any optax optimizer. Each worker keeps its own state, also across exchanges.
            Without it, what comes in is an update already, as at the end of an `optax.chain`.
        sync_every: Steps from one exchange to the next.
        outer: The center's optimizer. The default, `optax.sgd(1.0)`, is plain averaging.
        warmup_steps: Synchronous steps to take first. The period counts from their end.
        fragments: Deals the leaves into this many groups of near-equal size, each with its own
            outer state, which take turns within the period. That lowers the peak traffic.
        split_leaves: Lets fragments cut a large leaf along its first axis, as scanned layers need.
            `outer` then sees those rows as a leaf.
        overlap: Steps, up to `sync_every`, that a worker goes on for after an exchange, before it
            moves to the new center plus what it has learned meanwhile.
        codec: Compresses the exchanges, but not the warm-up; see `jaxdist.codecs`.
        frozen: True for the leaves to leave out, or a function that makes such a mask of the
            parameters, as for `optax.freeze`. They are not updated or sent, and have no state.
        axis_name: The mapped axis or axes that workers lie along, or None for one worker.

    Returns:
        The distributed optimizer. Its `update` needs `params`.

    Examples:
        >>> import jaxdist, numpy as np, optax
        >>> loss, data = lambda w, x: ((w - x) ** 2).mean(), np.full(64, 3.0)
        >>> tx = jaxdist.local_sgd(optax.sgd(0.25), sync_every=5)
        >>> result = jaxdist.fit(loss, 0.0, tx, data, steps=20, workers=2)
        >>> round(float(result.params), 2), result.metrics["exchanges"]
        (3.0, 4)

    References:
        Stich, Local SGD Converges Fast and Communicates Little, 2019.
        Lin, Stich, Patel and Jaggi, Don't Use Large Mini-Batches, Use Local SGD, 2020.
    """
    outer = optax.sgd(1.0) if outer is None else outer
    rule = LocalSGD(
        inner,
        outer,
        sync_every=sync_every,
        warmup_steps=warmup_steps,
        fragments=fragments,
        split_leaves=split_leaves,
        overlap=overlap,
    )
    return from_rule(rule, axis_name=axis_name, frozen=frozen, codec=codec)


def diloco(
    inner: optax.GradientTransformation | None = None,
    *,
    sync_every: int,
    outer_learning_rate: optax.ScalarOrSchedule = 0.7,
    outer_momentum: float = 0.9,
    warmup_steps: int = 0,
    fragments: int = 1,
    split_leaves: bool = False,
    overlap: int = 0,
    codec: AnyCodec | None = None,
    frozen: Frozen | None = None,
    axis_name: AxisName = DEFAULT_AXIS,
) -> optax.GradientTransformationExtraArgs:
    """`local_sgd` with Nesterov momentum as the outer optimizer.

        every step:    x ← x + inner(g)
        an exchange:   Δ = mean(c − x);   m ← μm + Δ;   c ← c − η(Δ + μm);   x ← c

    The defaults are the paper's, for runs of hundreds of exchanges. For a few dozen, start from
    `outer_learning_rate=1.0, outer_momentum=0.6`.

    Args:
        inner: Any optax optimizer. Each worker keeps its own state, also across exchanges.
            Without it, what comes in is an update already, as at the end of an `optax.chain`.
        sync_every: Steps from one exchange to the next.
        outer_learning_rate: The center's learning rate η, or a schedule that counts exchanges.
        outer_momentum: The center's momentum μ.
        warmup_steps: As in `local_sgd`.
        fragments: As in `local_sgd`. More than one is streaming DiLoCo.
        split_leaves: As in `local_sgd`.
        overlap: As in `local_sgd`.
        codec: Compresses the exchanges; see `jaxdist.codecs`.
        frozen: True for the leaves to leave out, or a function that makes such a mask of the
            parameters, as for `optax.freeze`. They are not updated or sent, and have no state.
        axis_name: The mapped axis or axes that workers lie along, or None for one worker.

    Returns:
        The distributed optimizer. Its `update` needs `params`.

    Examples:
        >>> import jaxdist, numpy as np, optax
        >>> loss, data = lambda w, x: ((w - x) ** 2).mean(), np.full(64, 3.0)
        >>> tx = jaxdist.diloco(optax.sgd(0.25), sync_every=5)
        >>> result = jaxdist.fit(loss, 0.0, tx, data, steps=100, workers=2)
        >>> round(float(result.params), 2), result.metrics["exchanges"]
        (3.0, 20)

    References:
        Douillard et al., DiLoCo: Distributed Low-Communication Training of Language Models, 2023.
        Douillard et al., Streaming DiLoCo with overlapping communication, 2025.
    """
    if not callable(outer_learning_rate):
        arguments.hyperparameter("outer_learning_rate", outer_learning_rate, 0)
    arguments.hyperparameter("outer_momentum", outer_momentum, 0, 1, closed="[")
    outer = optax.sgd(outer_learning_rate, momentum=outer_momentum, nesterov=True)
    rule = DiLoCo(
        inner,
        outer,
        sync_every=sync_every,
        warmup_steps=warmup_steps,
        fragments=fragments,
        split_leaves=split_leaves,
        overlap=overlap,
    )
    return from_rule(rule, axis_name=axis_name, frozen=frozen, codec=codec)
