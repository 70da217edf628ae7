"""The stored layout of optimizer state, and how to find it inside other state."""

import dataclasses
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist import collectives, counters, trees
from jaxdist.trees import Path, Tree

FORMAT_VERSION = 1

# {"jaxdist:<method>:<axes>": format version}. A dict key survives what a class does not: nnx.split,
# flax.serialization and Orbax. The version's leading axes show how the state is stacked.
Tag: TypeAlias = dict[str, jax.Array]

_TAG_PREFIX = "jaxdist:"


def make_tag(method: str, axes: tuple[str, ...]) -> Tag:
    return {f"{_TAG_PREFIX}{method}:{','.join(axes)}": jnp.array(FORMAT_VERSION, jnp.int32)}


def check_version(what: str, version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, but this jaxdist reads only up to "
            f"{FORMAT_VERSION}. Upgrade jaxdist."
        )


class Traffic(NamedTuple):
    """Running totals, each a (low, high) pair of uint32."""

    exchanges: jax.Array
    bytes_sent: jax.Array
    bytes_received: jax.Array

    @classmethod
    def of(cls, exchanges: int = 0, sent: int = 0, received: int = 0) -> "Traffic":
        return cls(*map(counters.of, (exchanges, sent, received)))

    def after_exchange(self, sent: int, received: int) -> "Traffic":
        return Traffic(*map(counters.add, self, (1, sent, received)))


class RuleState(NamedTuple):
    """One worker's state of a distributed optimizer.

    Attributes:
        tag: The method, its axes and the format version.
        step: How many times `update` has been called.
        local: The rule's state that is this worker's own.
        center: The shared model, in float32 at least; None if the workers' parameters are it.
        shared: The rule's state that all workers agree on, one entry a fragment.
        feedback: The codec's residuals and state, one entry a fragment; None without a codec.
        traffic: Exchanges and bytes so far.
    """

    tag: Tag
    step: jax.Array
    local: Tree
    center: Tree
    shared: tuple[Tree, ...]
    feedback: tuple[Tree, ...]
    traffic: Traffic


def fresh_state(state: Tree, params: Tree) -> Tree:
    """Gives new state the types it will keep, and buffers that can be donated with `params`."""
    seen = {id(leaf) for leaf in jax.tree.leaves(params)}

    def own(leaf: Any) -> Any:
        shared = id(leaf) in seen
        seen.add(id(leaf))
        return leaf.copy() if shared else leaf

    return collectives.vary_with(jax.tree.map(own, trees.keep_dtypes(state, state)), params)


def same_types(new: Tree, old: Tree) -> Tree:
    """Keeps state's types from one step to the next, as `scan` and the jit cache need."""
    return collectives.vary_like(trees.keep_dtypes(new, old), old)


@dataclasses.dataclass(frozen=True)
class Found:
    """A jaxdist state inside a larger tree."""

    method: str
    axes: tuple[str, ...]
    path: Path
    stacked: int
    leaves: dict[Path, Any]

    @property
    def is_rule(self) -> bool:
        return ("traffic", "exchanges") in self.leaves

    def under(self, *field: str) -> dict[Path, Any]:
        return _under(self.leaves, field)

    def holds(self, path: Path, *field: str) -> bool:
        """Whether `path`, from the root of the larger tree, lies in this state's `field`."""
        prefix = (*self.path, *field)
        return path[: len(prefix)] == prefix


def _under(leaves: dict[Path, Any], prefix: Path) -> dict[Path, Any]:
    depth = len(prefix)
    return {path[depth:]: leaf for path, leaf in leaves.items() if path[:depth] == prefix}


def find_states(tree: Tree) -> list[Found]:
    """Every jaxdist state in `tree`, outermost first."""
    leaves = trees.by_path(tree)
    found = []
    for path, version in leaves.items():
        if path[-2:-1] == ("tag",) and path[-1].startswith(_TAG_PREFIX):
            _, method, axes = path[-1].split(":", 2)
            names = tuple(filter(None, axes.split(",")))
            found.append(
                Found(method, names, path[:-2], np.ndim(version), _under(leaves, path[:-2]))
            )
    return sorted(found, key=lambda state: len(state.path))


def outermost(states: list[Found]) -> list[Found]:
    return [s for s in states if not any(o is not s and o.holds(s.path) for o in states)]


def axes_within(tree: Tree) -> tuple[str, ...]:
    """The axes that the jaxdist states in `tree` communicate over."""
    return tuple(dict.fromkeys(axis for state in find_states(tree) for axis in state.axes))


def check_unstacked(state: Any, expected: type, method: str) -> None:
    if not isinstance(state, expected):
        raise TypeError(
            f"{method} was given a {type(state).__name__} as its state. Pass the state that its "
            "own init returned: update(grads, state, params)."
        )
    if shape := np.shape(jax.tree.leaves(state.tag)[0]):  # type: ignore[attr-defined]
        raise ValueError(
            f"The state of {method} still has worker axes of shape {shape}. update takes one "
            "worker's state: inside shard_map, drop the leading axis of each leaf first."
        )
