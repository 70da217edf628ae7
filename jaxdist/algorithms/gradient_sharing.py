"""Gradient sharing: workers exchange their optimizers' updates, encoded."""

from typing import Any

import optax

from jaxdist import arguments, trees
from jaxdist.algorithms.local_optimizer import LocalOptimizerRule
from jaxdist.codecs import threshold
from jaxdist.codecs.exchange import AnyCodec
from jaxdist.collectives import DEFAULT_AXIS, AxisName
from jaxdist.lockstep import from_rule
from jaxdist.rule import Context
from jaxdist.trees import Tree

DEFAULT_CODEC = threshold()
SUMMING = "gradient_sharing_sum"


class GradientSharing(LocalOptimizerRule):
    # x ← x + Σu / p, or x + Σu

    def __init__(self, inner: optax.GradientTransformation, reduce: str) -> None:
        super().__init__(inner)
        self.reduce = arguments.one_of("reduce", reduce, ("mean", "sum"))

    @property
    def name(self) -> str:
        # Stored state must tell the two apart, because their residuals are resized differently.
        return "gradient_sharing" if self.reduce == "mean" else SUMMING

    def commit(
        self, shared: Tree, center: Tree, total: Tree, count: Any, context: Context
    ) -> tuple[Tree, Tree]:
        return trees.divide(total, context.workers) if self.reduce == "mean" else total, shared


def gradient_sharing(
    inner: optax.GradientTransformation,
    *,
    codec: AnyCodec | None = DEFAULT_CODEC,
    reduce: str = "mean",
    axis_name: AxisName = DEFAULT_AXIS,
) -> optax.GradientTransformationExtraArgs:
    """Has each worker run its own `inner` and send the update, encoded, to all.

    This is Strom's method (2015) as Deeplearning4j runs it. Every worker applies the same decoded
    messages, its own included, so the replicas stay equal.

    Args:
        inner: Any optax optimizer. Each worker keeps its own state.
        codec: The format of the messages, by default `codecs.threshold()`. None sends them whole.
        reduce: Whether to apply the updates' "mean", or their "sum" as Deeplearning4j does.
        axis_name: The mapped axis or axes that workers lie along, or None for one worker.

    Returns:
        The distributed optimizer.
    """
    return from_rule(GradientSharing(inner, reduce), axis_name=axis_name, codec=codec)
