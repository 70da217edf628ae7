"""The stored layout of optimizer state, and how to find it inside other state."""

import dataclasses
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.base import counters, trees, varying
from jaxdist.base.trees import Leaf, Path, Tree

FORMAT_VERSION = 1  # of optimizer state and pickles; checkpoints have their own

# {"jaxdist:<method>:<axes>": format version}. A dict key survives what a class does not: nnx.split,
# flax.serialization and Orbax. The version's leading axes show how the state is stacked.
Tag: TypeAlias = dict[str, jax.Array]

_TAG_PREFIX = "jaxdist:"
_SUMS = ",,sum"  # after the axes, whose names are never empty and hold no comma
_SUMS_UNMARKED = "gradient_sharing_sum"  # stored before there was a mark
# Methods and axes may both hold ":", so only its maker knows where a key divides.
_METHOD_OF_KEY: dict[str, str] = {}


def make_tag(method: str, axes: tuple[str, ...], sums: bool = False) -> Tag:
    """`sums` marks a rule that adds its workers' messages up, for `resize` to see."""
    key = f"{_TAG_PREFIX}{method}:{','.join(axes)}{_SUMS * (sums and method != _SUMS_UNMARKED)}"
    _METHOD_OF_KEY[key] = method
    return {key: jnp.array(FORMAT_VERSION, jnp.int32)}


def _read_tag(path: Path) -> tuple[str, tuple[str, ...], bool] | None:
    """The arguments of `make_tag`, if `path` leads to a tag."""
    if path[-2:-1] != ("tag",) or not path[-1].startswith(_TAG_PREFIX):
        return None
    method = _METHOD_OF_KEY.get(path[-1], path[-1].split(":")[1])
    axes = path[-1].removeprefix(f"{_TAG_PREFIX}{method}:").removesuffix(_SUMS).split(",")
    return method, tuple(filter(None, axes)), path[-1].endswith(_SUMS) or method == _SUMS_UNMARKED


def with_verdict(tag: Tag, lost: jax.Array) -> Tag:
    """A version below zero says that the workers had no center in common."""
    own = (key for key in tag if key.startswith(_TAG_PREFIX))
    return {**tag, **{key: jnp.where(lost, -FORMAT_VERSION, tag[key]) for key in own}}


def without_axes(path: Path) -> Path:
    return (*path[:-1], _TAG_PREFIX + tag[0]) if (tag := _read_tag(path)) else path


def is_tag(spelled_path: str) -> bool:
    return f"/tag/{_TAG_PREFIX}" in f"/{spelled_path}"


def check_version(what: str, version: int, newest: int = FORMAT_VERSION) -> None:
    if version > newest:
        raise ValueError(
            f"{what} has format version {version}, but this jaxdist reads only up to {newest}. "
            "Upgrade jaxdist."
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


class Overlapping(NamedTuple):
    """The `local` of a rule with an overlap: the rule's `own` state, and the `move` in flight."""

    own: Tree
    move: Tree


def fresh_state(state: Tree, params: Tree) -> Tree:
    """Gives new state the types it will keep, and buffers that can be donated with `params`."""
    seen = {id(leaf) for leaf in jax.tree.leaves(params)}

    def own(leaf: Leaf) -> Leaf:
        shared = id(leaf) in seen
        seen.add(id(leaf))
        return leaf.copy() if shared else leaf

    return varying.vary_with(jax.tree.map(own, trees.keep_dtypes(state, state)), params)


def same_types(new: Tree, old: Tree) -> Tree:
    """Keeps state's types from one step to the next, as `scan` and the jit cache need."""
    return varying.vary_like(same_dtypes(new, old), old)


def same_dtypes(new: Tree, old: Tree) -> Tree:
    if changed := set(trees.paths(new)) ^ set(trees.paths(old)):
        raise ValueError(
            f"The optimizer's state gained or lost leaf {trees.spell(min(changed))} in a step, as "
            "that of optax.monitor does. Have its init return every leaf, or chain it before the "
            "jaxdist method."
        )
    return trees.keep_dtypes(new, old)


@dataclasses.dataclass(frozen=True)
class Found:
    """A jaxdist state inside a larger tree."""

    method: str
    axes: tuple[str, ...]
    sums: bool
    path: Path
    stacked: int
    leaves: dict[Path, Leaf]

    @property
    def is_rule(self) -> bool:
        return ("traffic", "exchanges") in self.leaves

    def under(self, *field: str) -> dict[Path, Leaf]:
        return _under(self.leaves, field)

    def holds(self, path: Path, *field: str) -> bool:
        """Whether `path`, from the root of the larger tree, lies in this state's `field`."""
        prefix = (*self.path, *field)
        return path[: len(prefix)] == prefix


def _under(leaves: dict[Path, Leaf], prefix: Path) -> dict[Path, Leaf]:
    depth = len(prefix)
    return {path[depth:]: leaf for path, leaf in leaves.items() if path[:depth] == prefix}


def find_states(tree: Tree) -> list[Found]:
    """Every jaxdist state in `tree`, outermost first."""
    leaves = trees.by_path(tree)
    found = [
        Found(*tag, path[:-2], np.ndim(version), _under(leaves, path[:-2]))
        for path, version in leaves.items()
        if (tag := _read_tag(path))
    ]
    return sorted(found, key=lambda state: len(state.path))


def outermost(states: list[Found]) -> list[Found]:
    return [s for s in states if not any(o is not s and o.holds(s.path) for o in states)]


def axes_within(tree: Tree) -> tuple[str, ...]:
    """The axes that the jaxdist states in `tree` communicate over."""
    return tuple(dict.fromkeys(axis for state in find_states(tree) for axis in state.axes))


def check_unstacked(state: object, expected: type, method: str) -> None:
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


def is_state(node: object) -> bool:
    """Whether `node` is itself the state of a rule or of one of jaxdist's wrappers."""
    tag = getattr(node, "tag", None) if isinstance(node, tuple) else None
    return isinstance(tag, dict) and any(str(key).startswith(_TAG_PREFIX) for key in tag)


def holds_work(tree: Tree) -> bool:
    """Whether `tree`'s optimizers may have steps or gradients that no exchange has shared."""
    return any(s.under("center") or s.method == "accumulate" for s in find_states(tree))
