"""Changing the number of workers that a training state has."""

import jax
import jax.numpy as jnp

from jaxdist import inspection
from jaxdist.base import trees
from jaxdist.base.trees import Path, Tree
from jaxdist.lockstep import weights
from jaxdist.state import find_states
from jaxdist.workers import Workers, spread


def resize(params: Tree, opt_state: Tree, workers: int | Workers) -> tuple[Tree, Tree]:
    """Returns stacked parameters and optimizer state for another number of workers.

    The center and its optimizer's state carry over exactly. Every worker gets the mean of the
    workers' parameters and optimizer states, so the steps since the last exchange count at the
    next. They, residuals and delayed gradients keep their effect on the model.

    Args:
        params: The workers' parameters, stacked.
        opt_state: Their optimizer state, stacked along the same one axis.
        workers: The new count, or a `Workers` to place the result on.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> tx = jaxdist.local_sgd(optax.sgd(0.1), sync_every=5)
        >>> opt_state = jaxdist.Workers(2).replicate(tx.init(0.0))
        >>> params, opt_state = jaxdist.checkpoint.resize(jnp.array([1.0, 3.0]), opt_state, 3)
        >>> params.tolist(), opt_state.center.tolist()
        ([2.0, 2.0, 2.0], [0.0, 0.0, 0.0])
    """
    workers = workers if isinstance(workers, Workers) else spread(workers)
    inspection.centers_of(opt_state, params)
    states = find_states(opt_state)
    if states[0].stacked != 1:
        raise ValueError(
            f"resize takes state with one worker axis, but this has {states[0].stacked}. Pass "
            "state that is stacked as Workers.replicate stacks it."
        )
    shrink = len(next(iter(states[0].under("tag").values()))) / workers.size
    model, merged = inspection.merged((params, opt_state))
    summing = [state for state in find_states(merged) if state.sums]
    centers = {path: x for state in summing for path, x in state.under("center").items()}

    windows = {(*s.path, "held"): s.leaves["held",] for s in states if s.method == "accumulate"}

    def residual(path: Path, leaf: jax.Array) -> jax.Array:
        if path in windows:
            amount = inspection.merged(weights.held(jnp.asarray(windows[path])))
            return jnp.where(leaf < 0, weights.as_held(amount), leaf)
        held = any(
            s.holds(path, "local", "move")
            or (s.holds(path, "feedback") and path[len(s.path) + 2] == "residual")
            for s in summing
        )
        return leaf * shrink if held else leaf

    def progress(path: Path, leaf: jax.Array) -> jax.Array:
        return scale_progress(leaf, centers[path], shrink) if path in centers else leaf

    return workers.replicate(
        (trees.map_with_path(progress, model), trees.map_with_path(residual, merged))
    )


def scale_progress(params: Tree, center: Tree, factor: float) -> Tree:
    return jax.tree.map(lambda x, c: (c + factor * (x - c)).astype(x.dtype), params, center)
