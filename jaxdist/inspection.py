"""Reading a model and figures out of optimizer state."""

import collections
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist.base import collectives, counters, meshes, processes, trees
from jaxdist.base.collectives import AxisName
from jaxdist.base.trees import Leaf, Path, Tree
from jaxdist.state import Found, Traffic, find_states, outermost

# The counter that each wrapper adds to the metrics.
_WRAPPER_COUNTERS = {"accumulate": "micro_steps", "skip_nonfinite": "skipped"}


def eval_params(opt_state: Tree, params: Tree) -> Tree:
    """Returns the model to evaluate: the outermost center, or else the workers' consensus.

    Args:
        opt_state: Any tree that holds jaxdist's state, stacked over workers or not.
        params: The workers' parameters, stacked like `opt_state`.

    Returns:
        New arrays, typed like `params`, without worker axes.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> tx = jaxdist.local_sgd(optax.sgd(0.1), sync_every=5)
        >>> opt_state = jaxdist.Workers(2).replicate(tx.init(4.0))
        >>> float(jaxdist.eval_params(opt_state, jnp.array([1.0, 3.0])))  # the center
        4.0
    """
    centers, stacked = centers_of(opt_state, params), find_states(opt_state)[0].stacked
    model = trees.map_with_path(lambda path, x: centers.get(path, x), params)
    dtypes = tuple(jnp.result_type(leaf) for leaf in jax.tree.leaves(params))
    return merged(model, stacked, dtypes)


def evaluation_point(opt_state: Tree, model: Tree) -> Tree:
    """`model`, or where a schedule-free optimizer that trains at `model` is to be evaluated."""
    stacked, kind = find_states(opt_state)[0].stacked, optax.contrib.ScheduleFreeState
    nodes = jax.tree.leaves(opt_state, lambda node: isinstance(node, kind))
    leaves = trees.by_path(model)
    for node in (node for node in nodes if isinstance(node, kind)):
        state = merged(node._replace(base_optimizer_state=None, z=trees.by_path(node.z)), stacked)
        own = {path: leaves[path] for path in state.z}
        leaves |= trees.keep_dtypes(optax.contrib.schedule_free_eval_params(state, own), own)
    return trees.map_with_path(lambda path, _: leaves[path], model)


def merged(tree: Tree, stacked: int = 1, dtypes: tuple[np.dtype, ...] = ()) -> Tree:
    """`tree` without its worker axes, sharded over the others as it was."""
    merge = functools.partial(_merged, stacked=stacked, dtypes=dtypes)
    if meshes.is_traced(tree) or meshes.context_mesh() is None:
        specs = jax.tree.map(lambda x: jax.P(*tuple(meshes.typed_spec(x))[stacked:]), tree)
        return meshes.on_auto_axes(merge, tree, out_specs=specs)
    return meshes.apart_from_context(lambda tree: processes.local_copy(merge(tree)), tree)


@jax.jit(static_argnames=("stacked", "dtypes"))
def _merged(tree: Tree, stacked: int, dtypes: tuple[np.dtype, ...]) -> Tree:
    leaves, structure = jax.tree.flatten(trees.merge_workers(tree, stacked))
    return jax.tree.unflatten(structure, map(jnp.astype, leaves, dtypes) if dtypes else leaves)


def centers_of(opt_state: Tree, params: Tree) -> dict[Path, jax.Array]:
    """The outermost center of each leaf that has one. Raises unless the two go together."""
    states = _states_in(opt_state)
    stacked, leaves = states[0].stacked, trees.by_path(params)
    workers = np.shape(next(iter(states[0].under("tag").values())))
    centers: dict[Path, jax.Array] = {}
    for state in reversed(states):
        centers.update(state.under("center"))
    for path, leaf in {**leaves, **centers}.items():
        shape = np.shape(leaves[path]) if path in leaves else None
        if shape != np.shape(leaf) or np.shape(leaf)[:stacked] != workers:
            raise ValueError(
                f"Leaf {trees.spell(path)} is {'missing' if shape is None else shape} in params, "
                f"which does not fit opt_state with its worker axes {workers}. Pass the "
                "parameters that go with this state, stacked in the same way."
            )
    return centers


def metrics(opt_state: Tree, *, axis_name: AxisName = None) -> dict[str, int | float]:
    """Returns the optimizer's counters as Python numbers, without communicating.

    Args:
        opt_state: Any tree that holds jaxdist's state, stacked over workers or not.
        axis_name: Picks among nested optimizers. The default is the outermost.

    Returns:
        `steps`, `exchanges`, `bytes_sent` (the size of one worker's messages), `bytes_received`
        (what the collectives brought in to one worker), and what wrappers and codecs add.
        A codec's figures are means over this process's workers, and `overflow` the worst one's.
        Optimizers side by side, as in `optax.partition`, have their traffic added up.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> tx, params = jaxdist.synchronous(optax.sgd(0.1), axis_name=None), jnp.ones(3)
        >>> jaxdist.metrics(tx.update(params, tx.init(params))[1])
        {'steps': 1, 'exchanges': 1, 'bytes_sent': 12, 'bytes_received': 0}
    """
    states = _states_in(opt_state)
    rules = [state for state in states if state.is_rule]
    if axis_name is not None:
        wanted = set(collectives.axis_names(axis_name))
        rules = [state for state in rules if wanted <= set(state.axes)]
        if not rules:
            known = sorted({axis for state in states for axis in state.axes})
            raise ValueError(f"No optimizer runs over axis_name={axis_name!r}. Pick from {known}.")
    rules = outermost(rules)

    figures: dict[str, int | float] = {"steps": max(_count(s, "step") for s in rules or states)}
    for name in Traffic._fields:
        figures[name] = sum(_count(state, "traffic", name) for state in rules)
    feedbacks = [
        (state.under("feedback", fragment), state.stacked)
        for state in rules
        for fragment in sorted({path[0] for path in state.under("feedback")})
    ]
    figures.update(codec_figures(feedbacks))
    for state in reversed(states):
        if name := _WRAPPER_COUNTERS.get(state.method, ""):
            figures[name] = _count(state, name)
    return figures


def _states_in(opt_state: Tree) -> list[Found]:
    if states := find_states(opt_state):
        for state in states:
            _check_started_together(state)
        return states
    raise ValueError(
        "opt_state holds no jaxdist state. Pass the state of an optimizer that jaxdist wraps, "
        "such as jaxdist.synchronous(optax.adam(1e-3))."
    )


def _check_started_together(state: Found) -> None:
    version = next(iter(state.under("tag").values()))
    known = not isinstance(version, jax.core.Tracer | jax.ShapeDtypeStruct)
    if known and state.under("center") and _on_host(version, state.stacked)[0] < 0:
        raise ValueError(
            f"The workers of {state.method} started from different parameters, each with a center "
            "of its own, so they could never have met, and their first exchange gave NaN. Start "
            "all from the same parameters, or call init inside a map that names their axis."
        )


def _count(state: Found, *field: str) -> int:
    """A counter that all workers agree on."""
    return counters.read(_on_host(state.leaves[field], state.stacked)[0])


def _on_host(leaf: Leaf, stacked: int) -> np.ndarray:
    """The values of the workers that this process holds, along one axis."""
    if isinstance(leaf, jax.core.Tracer):
        raise TypeError("metrics runs on the host. Call it outside jit, on the state returned.")
    return np.reshape(processes.local_part(leaf), (-1, *np.shape(leaf)[stacked:]))


def codec_figures(feedbacks: list[tuple[dict[Path, Leaf], int]]) -> dict[str, int | float]:
    """Merges codec states, each given as its leaves and its number of worker axes."""
    figures: dict[str, float] = collections.defaultdict(int)
    squares: dict[str, float] = collections.defaultdict(float)
    weights: dict[str, int] = collections.defaultdict(int)
    for leaves, stacked in feedbacks:
        residuals = [x for path, x in leaves.items() if path[0] == "residual" and np.size(x)]
        size = sum(math.prod(np.shape(x)[stacked:]) for x in residuals)
        norms = [("residual_norm", x) for x in residuals]
        for path, leaf in leaves.items():
            if path[0] == "clipped_norm":
                norms.append((path[0], leaf))
            elif path[0] == "means":
                figures[path[1]] += size * float(_on_host(leaf, stacked).mean())
                weights[path[1]] += size
            elif path[0] == "totals":
                figures[path[1]] += max(map(counters.read, _on_host(leaf, stacked)))
        for name in {name for name, _ in norms}:
            squares[name] += _mean_square([leaf for of, leaf in norms if of == name], stacked)
    figures.update({name: figures[name] / weight for name, weight in weights.items()})
    return {**figures, **{name: math.sqrt(total) for name, total in squares.items()}}


def _mean_square(leaves: list[Leaf], stacked: int) -> float:
    """The squared norm of a worker's leaves, over this process's workers. No array is moved."""
    by_place = collections.defaultdict(list)
    for leaf in leaves:
        whole = getattr(leaf, "is_fully_addressable", True)
        for x in (
            [leaf] if whole else {str(s.index): s.data for s in leaf.addressable_shards}.values()
        ):
            by_place[frozenset(x.devices()) if isinstance(x, jax.Array) else None].append(x)
    with meshes.no_context():
        norms = jax.device_get([_norms(arrays) for arrays in by_place.values()])
    workers = math.prod(np.shape(leaves[0])[:stacked])
    if stacked and not getattr(leaves[0], "is_fully_addressable", True):
        workers = workers // len(leaves[0]) * len(processes.local_rows(leaves[0]))
    return float(np.square(np.concatenate(norms), dtype=float).sum()) / workers


@jax.jit
def _norms(arrays: list[jax.Array]) -> jax.Array:
    # In these units the squares, and their own reciprocals, stay within float32.
    units = [jnp.clip(abs(x).max(), 1e-30, 1e30) for x in arrays]
    return jnp.stack([u * ((x / u) ** 2).sum() ** 0.5 for x, u in zip(arrays, units, strict=True)])
