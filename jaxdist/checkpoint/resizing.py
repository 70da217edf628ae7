"""Changing the number of workers that a training state has."""

import jax
import numpy as np

from jaxdist import trees
from jaxdist.algorithms.gradient_sharing import SUMMING
from jaxdist.inspection import eval_params
from jaxdist.state import find_states
from jaxdist.trees import Path, Tree
from jaxdist.workers import Workers, spread


def resize(params: Tree, opt_state: Tree, workers: int | Workers) -> tuple[Tree, Tree]:
    """Returns stacked parameters and optimizer state for another number of workers.

    The center and its optimizer's state carry over exactly. Every worker restarts from the center,
    or from the consensus if there is none, with the mean of the workers' optimizer states.
    Residuals and delayed gradients are shared out so that their effect on the model is kept.

    Args:
        params: The workers' parameters, stacked.
        opt_state: Their optimizer state, stacked along the same one axis.
        workers: The new count, or a `Workers` to place the result on.
    """
    workers = workers if isinstance(workers, Workers) else spread(workers)
    model, states = eval_params(opt_state, params), find_states(opt_state)
    if states[0].stacked != 1:
        raise ValueError(
            f"resize takes state with one worker axis, but this has {states[0].stacked}. Pass "
            "state that is stacked as Workers.replicate stacks it."
        )
    before = len(next(iter(states[0].under("tag").values())))
    merged = merge_workers(opt_state)
    centers: dict[Path, jax.Array] = {}
    for state in reversed(find_states(merged)):
        centers.update(state.under("center"))

    def carried(path: Path, leaf: jax.Array) -> jax.Array:
        for state in states:
            if state.holds(path, "center"):  # a nested center restarts from the outermost too
                return centers[path[len(state.path) + 1 :]]
            if state.holds(path, "feedback") and path[len(state.path) + 2] == "residual":
                return leaf * residual_factor(state.method, before, workers.size)
        return leaf

    return workers.replicate((model, trees.map_with_path(carried, merged)))


@jax.jit
def merge_workers(stacked: Tree) -> Tree:
    return jax.tree.map(trees.consensus, stacked)


def residual_factor(method: str, before: int, after: int) -> np.float32:
    """What the mean residual is scaled by, for the model to get the same in the end."""
    return np.float32(before / after if method == SUMMING else 1)
