"""Making a run's first optimizer state out of the `opt_state` that `fit` was given."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist.base import abstract, meshes, processes, trees
from jaxdist.base.trees import Leaf, Path, Tree
from jaxdist.clock import SKIPPING
from jaxdist.data import ArrayBatches, BatchSource, Leg
from jaxdist.inspection import merged
from jaxdist.lockstep.transformation import driver_of
from jaxdist.lockstep.wrapper import Wrapper
from jaxdist.state import Overlapping, RuleState, find_states, is_state, outermost

_SKIPPING = (*SKIPPING, optax.ApplyIfFiniteState)


def carried(tx: optax.GradientTransformation, params: Tree, given: Tree) -> tuple[Tree, int]:
    """A state of `tx`, stacked if `given` is, and the steps that lie behind it."""
    like, rules = abstract.shapes(tx.init, params), [s for s in find_states(given) if s.is_rule]
    for node in jax.tree.leaves(like, lambda x: isinstance(x, _SKIPPING) or is_state(x)):
        if isinstance(node, _SKIPPING) and find_states(node):
            raise ValueError(
                "opt_state does not tell how many batches lie behind it, since the method is in "
                f"a {type(node).__name__}. Use jaxdist.accumulate or skip_nonfinite instead."
            )
    if not rules:
        counts = [x for path, x in trees.by_path(given).items() if path[-1:] == ("count",)]
        steps = max((int(x) for x in counts if not np.shape(x)), default=0) * _window(tx)
        return _counted(tx, _planted(tx.init(params), given), steps), steps
    if isinstance(given, RuleState) and not (rules[0].axes or rules[0].stacked):
        steps = int(given.step)  # from outside lockstep, where wrappers keep nothing
        given = _counted(tx, _with_rule(tx.init(params), given), steps)
    return _fitted(given, like), _steps_of(given)


def placed(batches: BatchSource, state: Tree, steps: int, workers: int) -> BatchSource:
    """Arrays go on with what the epoch lacks, if `state` is of another number of workers."""
    first = find_states(state)[0]
    before = len(first.leaves["step",]) if first.stacked else workers
    if before == workers or not isinstance(batches, ArrayBatches):
        return batches
    size, now = batches.batch_size, [steps] * workers
    return batches.after([Leg(size, [0] * before, [steps] * before), Leg(size, now, now)])


def of_one_worker(state: Tree, params: Tree) -> Tree:
    """The consensus, on the host, as the protocols that are not lockstep start from it."""
    state = merged(state) if find_states(state)[0].stacked else state
    return meshes.off_mesh(centered(*meshes.off_mesh((state, params))))


def centered(opt_state: Tree, params: Tree) -> Tree:
    """`opt_state` with `params` as its center, but for the digits that their dtype lacks."""
    leaves = trees.by_path(params)
    states = outermost([state for state in find_states(opt_state) if state.under("center")])
    twins = {(*s.path, "center", *path): leaves[path] for s in states for path in s.under("center")}

    def follow(path: Path, center: Leaf) -> Leaf:
        if path not in twins:
            return center
        given = jnp.asarray(twins[path])
        return jnp.where(center.astype(given.dtype) == given, center, given.astype(center.dtype))

    return trees.map_with_path(follow, opt_state)


def _window(tx: optax.GradientTransformation) -> int:
    driver = driver_of(tx)
    return (driver.every or 1) * _window(driver.tx) if isinstance(driver, Wrapper) else 1


def _steps_of(state: Tree) -> int:
    first = find_states(state)[0]
    names = {"accumulate": ["micro_steps"], "skip_nonfinite": ["step", "skipped"]}
    fields = ["step"] if first.is_rule else names[first.method]
    return sum(int(np.ravel(processes.local_part(first.leaves[name,]))[0]) for name in fields)


def _counted(tx: optax.GradientTransformation, state: Tree, steps: int) -> Tree:
    """`state` with the counters that it would have after `steps`."""
    if isinstance(driver := driver_of(tx), Wrapper):
        inner = steps // (driver.every or 1)
        state = state._replace(step=jnp.int32(inner), inner=_counted(driver.tx, state.inner, inner))
    return jax.tree.map(
        lambda node: _at(node, steps) if is_state(node) else node, state, is_leaf=is_state
    )


def _at(state: Tree, steps: int) -> Tree:
    counter = "micro_steps" if "micro_steps" in state._fields else "step"
    return state._replace(**{counter: jnp.int32(steps)})


def _with_rule(fresh: Tree, given: RuleState) -> Tree:
    """`fresh` with the parts of `given` that are there, inside any of jaxdist's wrappers."""
    if is_state(fresh) and not isinstance(fresh, RuleState):
        return fresh._replace(inner=_with_rule(fresh.inner, given))
    if (
        not isinstance(fresh, RuleState)
        or find_states(fresh)[0].method != find_states(given)[0].method
    ):
        return given  # for `_fitted` to refuse
    parts = {name: x for name, x in given._asdict().items() if name != "tag" and jax.tree.leaves(x)}
    return fresh._replace(**parts)


def _planted(fresh: Tree, plain: Tree) -> Tree:
    """`fresh` with `plain` as the state of its inner optimizer."""

    def into(slot: Tree) -> Tree:
        if isinstance(slot, Overlapping):
            return slot._replace(own=into(slot.own))
        if isinstance(slot, RuleState):
            if slot.center is None and slot.shared[0] is not None:
                return slot._replace(shared=(into(slot.shared[0]),))
            return slot._replace(local=into(slot.local))
        if is_state(slot):
            return slot._replace(inner=into(slot.inner))
        if find_states(slot):
            return jax.tree.map(lambda x: into(x) if is_state(x) else x, slot, is_leaf=is_state)
        return _fitted(plain, slot)

    return into(fresh)


def _fitted(given: Tree, like: Tree) -> Tree:
    """`given` in the containers and dtypes of `like`, if it has its leaves."""
    found, wanted = trees.by_path(given), trees.by_path(like)
    stacked = min(1, next((state.stacked for state in find_states(given)), 0))
    for path in (*wanted, *found):
        has = np.shape(found[path])[stacked:] if path in found else "missing"
        needs = np.shape(wanted[path]) if path in wanted else "missing"
        if has != needs:
            raise ValueError(
                f"Leaf {trees.spell(path)} is {has} in opt_state, but {needs} in this optimizer's "
                "state. Pass a Result.opt_state of the same model and optimizer, or the state of "
                "the plain inner optimizer."
            )
    return trees.keep_dtypes(trees.map_with_path(lambda path, _: found[path], like), like)
