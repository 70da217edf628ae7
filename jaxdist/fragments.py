"""Groups of leaves that take turns to be exchanged."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxdist.base.trees import Tree


class Fragments:
    """Deals the leaves of `like` into at most `count` groups of near-equal size.

    The deal depends only on the leaves' sizes and order, and stored state depends on the deal.
    """

    def __init__(self, like: Tree, count: int) -> None:
        leaves = jax.tree.leaves(like)
        self._structure: Tree = jax.tree.structure(like)
        sizes = [math.prod(np.shape(leaf)) for leaf in leaves]
        loads = [0] * count
        self._owners = [0] * len(leaves)
        for leaf in sorted(range(len(leaves)), key=lambda i: -sizes[i]):
            self._owners[leaf] = lightest = loads.index(min(loads))
            loads[lightest] += sizes[leaf]
        self.count = max(self._owners, default=0) + 1

    def part(self, tree: Tree, fragment: int) -> Tree:
        """`tree` with None in place of the leaves of other fragments."""
        owned = zip(self._structure.flatten_up_to(tree), self._owners, strict=True)
        return self._structure.unflatten(x if owner == fragment else None for x, owner in owned)

    def split(self, tree: Tree) -> list[Tree]:
        return [self.part(tree, fragment) for fragment in range(self.count)]

    def join(self, parts: Sequence[Tree]) -> Tree:
        leaves = [self._structure.flatten_up_to(part) for part in parts]
        return self._structure.unflatten(leaves[j][i] for i, j in enumerate(self._owners))
