"""Leaves that are not trained, and that no driver ever sees."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist.base import trees
from jaxdist.base.trees import Leaf, Tree
from jaxdist.sparse.rows import is_deferred

Frozen: TypeAlias = Tree | Callable[[Tree], Tree]  # True for the leaves, or subtrees, to leave out


class Split:
    """Which leaves of `params` are frozen. A part of a tree has None in place of the others."""

    def __init__(self, frozen: Frozen | None, params: Tree) -> None:
        self._structure: Tree = jax.tree.structure(params, is_deferred)
        self._flags = [False] * len(jax.tree.leaves(params, is_deferred))
        if frozen is not None:
            self._flags = _flags(frozen, params)

    def __bool__(self) -> bool:
        return any(self._flags)

    def trainable(self, tree: Tree) -> Tree:
        return self._part(tree, False) if self else tree

    def frozen(self, tree: Tree) -> Tree:
        return self._part(tree, True) if self else None

    def join(self, trainable: Tree, frozen: Tree) -> Tree:
        """`frozen` may be a whole tree."""
        if not self:
            return trainable
        rows = zip(self._flags, self._flat(trainable), self._flat(frozen), strict=True)
        return self._structure.unflatten(old if flag else new for flag, new, old in rows)

    def _part(self, tree: Tree, wanted: bool) -> Tree:
        pairs = zip(self._flags, self._flat(tree), strict=True)
        return self._structure.unflatten(x if flag == wanted else None for flag, x in pairs)

    def _flat(self, tree: Tree) -> list[Leaf]:
        try:
            return self._structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"This tree is not shaped like the parameters: {error}") from None


def _flags(frozen: Frozen, params: Tree) -> list[bool]:
    # A mask that is an Equinox module can be called too.
    is_function = callable(frozen) and jax.tree.leaves(frozen) == [frozen]
    mask = frozen(params) if is_function else frozen
    for path, flag in trees.by_path(mask).items():
        if isinstance(flag, jax.core.Tracer) or np.shape(flag) or np.asarray(flag).dtype != bool:
            raise TypeError(
                f"frozen must have True or False for each leaf or subtree, but has {flag!r} at "
                f"{trees.spell(path)}. It cannot depend on the parameters' values."
            )
    flags, structure = cast(Tree, jax.tree.flatten(mask))
    try:
        subtrees = structure.flatten_up_to(params)
    except ValueError as error:
        raise ValueError(
            f"frozen must be shaped like the parameters, or a prefix: {error}"
        ) from None
    pairs = zip(flags, subtrees, strict=True)
    each = [bool(flag) for flag, tree in pairs for _ in jax.tree.leaves(tree, is_deferred)]
    if each and all(each):
        raise ValueError("frozen is True for every leaf. Make it False for those to be trained.")
    return each


@dataclasses.dataclass(frozen=True, eq=False)
class _Freezing:
    tx: optax.GradientTransformationExtraArgs
    frozen: Frozen

    def init(self, params: Tree) -> Tree:
        if trees.is_placeholder(params):
            return self.tx.init(params)
        return self.tx.init(Split(self.frozen, params).trainable(params))

    def update(self, updates: Tree, state: Tree, params: Tree | None = None, **extra: Tree) -> Tree:
        like = updates if params is None else params
        split = Split(self.frozen, like)
        own = None if params is None else split.trainable(params)
        update, state = self.tx.update(split.trainable(updates), state, own, **extra)
        zeros = jax.tree.map(_no_change, split.frozen(like), is_leaf=is_deferred)
        return split.join(update, zeros), state


def _no_change(leaf: Leaf) -> Leaf:
    return trees.map_floats(jnp.zeros_like, leaf) if is_deferred(leaf) else jnp.zeros_like(leaf)


def freeze(
    tx: optax.GradientTransformationExtraArgs, frozen: Frozen | None
) -> optax.GradientTransformationExtraArgs:
    """`tx` on the other leaves alone, with its own state. The frozen ones get updates of zero."""
    if frozen is None:
        return tx
    freezing = _Freezing(tx, frozen)
    return optax.GradientTransformationExtraArgs(freezing.init, freezing.update)


def thaw(tx: Tree) -> tuple[Tree, Frozen | None]:
    """The inverse of `freeze`, for a driver that sets the frozen leaves aside itself."""
    owner = getattr(getattr(tx, "update", None), "__self__", None)
    return (owner.tx, owner.frozen) if isinstance(owner, _Freezing) else (tx, None)
