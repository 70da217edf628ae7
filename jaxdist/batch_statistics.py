"""Noticing Flax's batch statistics among the parameters, where nothing would keep them up."""

import warnings
from collections.abc import Callable

import jax

from jaxdist.base import trees
from jaxdist.base.trees import Path, Tree

ADVICE = (
    "Pass them as model_state, with a loss_fn(params, state, batch) that returns (loss, new_state)."
)


def find(params: Tree) -> list[Path]:
    """Linen's collection `batch_stats`, and nnx's variables of the type `BatchStat`."""

    def is_statistic(node: object) -> bool:
        return any(
            (kind.__name__, kind.__module__.partition(".")[0]) == ("BatchStat", "flax")
            for kind in type(node).__mro__
        )

    boxed = jax.tree.map(
        lambda x: jax.tree.map(lambda _: is_statistic(x), x), params, is_leaf=is_statistic
    )
    return [path for path, flag in trees.by_path(boxed).items() if flag or "batch_stats" in path]


def check(loss: Callable[[Tree], jax.Array], params: Tree, paths: list[Path]) -> None:
    """While tracing. If the loss reads them, the user's optimizer may be holding them still."""
    reads: list[bool] = []
    probe = jax.custom_jvp(lambda x: x)
    probe.defjvps(lambda tangent, *_: reads.append(True) or tangent)  # type: ignore[func-returns-value]

    def of_statistics(given: dict[Path, jax.Array]) -> jax.Array:
        return probe(loss(trees.map_with_path(given.get, params)))

    leaves = trees.by_path(params)
    jax.eval_shape(jax.grad(of_statistics), {path: leaves[path] for path in paths})
    found = f"params has batch statistics, such as {trees.spell(paths[0])}, "
    if not reads:
        raise ValueError(f"{found}which would keep their first values for ever. {ADVICE}")
    warnings.warn(f"{found}which get gradients like any weight. {ADVICE}", stacklevel=2)
