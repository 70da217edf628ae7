"""The user's parameters, as an island reads and changes them."""

import functools
import hashlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist.base import abstract, finite, meshes, trees
from jaxdist.base.trees import Leaf, Tree
from jaxdist.fragments import Fragments
from jaxdist.islands.sites import Site
from jaxdist.rule import Rule


class Model:
    """Takes fragments out of the user's leaves, and puts changes back in.

    Attributes:
        like: The parameters' shapes and dtypes.
        near: Where the parameters lie.
        home: Where the center lies, and the exchange is computed.
        parts: Each fragment, as it lies at home.
    """

    def __init__(self, rule: Rule, params: Tree, offload: bool) -> None:
        trees.check_parameters(params)
        leaves = jax.tree.leaves(params)
        self._structure: Tree = jax.tree.structure(params)
        if not any(map(np.size, leaves)):
            raise ValueError("params has no entries to train. Pass the trainable parameters.")
        _refuse_traced(leaves)
        self.like = jax.tree.map(lambda x: abstract.described(x).update(sharding=None), params)
        self.near = Site.of(leaves)
        self.home = self.near.on_cpu() if offload else self.near
        self._fragments = fragments = Fragments.of(rule, self.like)
        self._origins = [_origin(leaf) for leaf in leaves]
        specs = jax.tree.map(self.near.spec_of, params)
        self._leaves = jax.tree.leaves(jax.tree.map(self.near.describe, self.like, specs))

        def placed(site: Site, part: Tree) -> Tree:
            pairs = zip(self._flat(part), self._flat(specs), strict=True)
            return self._structure.unflatten(
                x if x is None else site.describe(x, spec) for x, spec in pairs
            )

        with self.near.scope():
            bare = fragments.split(self.like)
        self.parts = [placed(self.home, part) for part in bare]
        self._near_parts = [placed(self.near, part) for part in bare]
        self._places = [
            [i for i, leaf in enumerate(self._flat(part)) if leaf is not None] for part in bare
        ]
        self._take = [
            self.near.jit(functools.partial(self._taken, j), part)
            for j, part in enumerate(self._near_parts)
        ]
        self._change = [self._changer(j) for j in range(fragments.count)]

    def layout(self) -> str:
        """The same on islands whose processes and devices hold the same shards."""
        if (mesh := self.home.mesh) is None:
            return ""
        owners = np.unique([d.process_index for d in mesh.devices.flat], return_inverse=True)[1]
        specs = [leaf.sharding.spec for leaf in jax.tree.leaves(self.parts)]
        return hashlib.sha256(str((mesh.shape, owners.tolist(), specs)).encode()).hexdigest()

    def enter(self, params: Tree) -> list[jax.Array]:
        """The leaves of `params`, where this island's programs can use them."""
        return self.near.put(self.check(params), self._leaves)

    def check(self, params: Tree) -> list[Leaf]:
        leaves, structure = jax.tree.flatten(params)
        _refuse_traced(leaves)
        types = [(np.shape(x), jnp.result_type(x)) for x in leaves]
        if structure != self._structure or types != [(x.shape, x.dtype) for x in self._leaves]:
            trees.check_same_shapes("params", params, "the tree given to join", self.like)
            for path, (_, dtype), was in zip(trees.paths(params), types, self._leaves, strict=True):
                if dtype != was.dtype:
                    raise TypeError(
                        f"Leaf {trees.spell(path)} is {dtype}, but was {was.dtype} at join. Cast "
                        "it before you join, or keep your step from changing it."
                    )
            raise TypeError(
                f"params is a {structure}, but was a {self._structure} at join. Pass the same "
                "containers."
            )
        return leaves

    def check_finite(self, leaves: list[jax.Array]) -> None:
        with self.near.scope():
            finite.check_finite("params", self._structure.unflatten(leaves))

    def leave(self, leaves: list[jax.Array], entered: list[jax.Array], params: Tree) -> Tree:
        """`params` with those of `leaves` that are not what `enter` gave, placed as they were."""
        rows = zip(leaves, entered, jax.tree.leaves(params), strict=True)
        return self._structure.unflatten(
            given if new is old else _back(new, _origin(given)) for new, old, given in rows
        )

    def take(self, leaves: list[jax.Array], fragment: int) -> Tree:
        """A copy of the fragment, at home, which the user's next step cannot donate."""
        part = self._take[fragment](leaves)
        if self.home is self.near:
            return part
        return jax.tree.map(self.home.receive, part, self.parts[fragment])

    def move(self, leaves: list[jax.Array], fragment: int, by: Tree) -> list[jax.Array]:
        """It may donate `by`."""
        return self._changed(leaves, fragment, by, adds=True)

    def set(self, leaves: list[jax.Array], fragment: int, to: Tree) -> list[jax.Array]:
        return self._changed(leaves, fragment, to, adds=False)

    def whole(self, parts: Sequence[Tree], like: Tree = None) -> Tree:
        """New arrays, typed and placed `like` these, or like the parameters given to `join`."""
        origins = self._origins if like is None else map(_origin, jax.tree.leaves(like))
        with self.near.scope():
            leaves = self._zeros()
        for fragment, part in enumerate(parts):
            leaves = self.set(leaves, fragment, part)
        return self._structure.unflatten(map(_back, leaves, origins))

    def copy(self, part: Tree) -> Tree:
        with self.home.scope():
            return jax.tree.map(jnp.copy, part)

    def _zeros(self) -> list[jax.Array]:
        where = [x.sharding if self.near.committed else None for x in self._leaves]
        return [
            jnp.zeros(x.shape, x.dtype, device=at)
            for x, at in zip(self._leaves, where, strict=True)
        ]

    def _changed(self, leaves: list[jax.Array], j: int, part: Tree, adds: bool) -> list[jax.Array]:
        if self.home is not self.near:
            part = jax.tree.map(self.near.receive, part, self._near_parts[j])
        new = dict(zip(self._places[j], self._change[j][adds](leaves, part), strict=True))
        return [new.get(i, leaf) for i, leaf in enumerate(leaves)]

    def _changer(self, j: int) -> Tree:
        def change(adds: bool, leaves: list[jax.Array], part: Tree) -> list[jax.Array]:
            params = self._structure.unflatten(leaves)
            old = self._fragments.part(params, j)
            new = optax.apply_updates(old, part) if adds else _copy(trees.keep_dtypes(part, old))
            pasted = self._flat(self._fragments.paste(params, new, j))
            return [pasted[i] for i in self._places[j]]

        like = [self._leaves[i] for i in self._places[j]]
        # The new leaves can take the place of the move, if it is as large and as wide as they are.
        pairs = zip(like, jax.tree.leaves(self.parts[j]), strict=True)
        fits = all(x.shape == piece.shape and x.dtype.itemsize >= 4 for x, piece in pairs)
        return [
            self.near.jit(
                functools.partial(change, adds), like, donate_argnums=(1,) * (adds and fits)
            )
            for adds in (False, True)
        ]

    def _taken(self, j: int, leaves: list[jax.Array]) -> Tree:
        return _copy(self._fragments.part(self._structure.unflatten(leaves), j))

    def _flat(self, tree: Tree) -> list[Leaf]:
        return self._structure.flatten_up_to(tree)


def _copy(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.array(x, x.dtype), tree)


def _origin(leaf: Leaf) -> jax.sharding.Sharding | None:
    return leaf.sharding if getattr(leaf, "committed", False) else None


def _back(leaf: jax.Array, origin: jax.sharding.Sharding | None) -> jax.Array:
    if origin is None or origin == leaf.sharding:
        return leaf
    with meshes.no_context():
        return jax.device_put(leaf, origin)


def _refuse_traced(leaves: list[Leaf]) -> None:
    if meshes.is_traced(leaves):
        raise TypeError("An Island runs on the host. Call it outside jit, between your steps.")
