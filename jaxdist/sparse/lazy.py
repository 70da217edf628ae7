"""Running an optimizer on the touched rows alone."""

import dataclasses
from collections.abc import Hashable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist.base import arguments, trees
from jaxdist.base.abstract import also_abstract
from jaxdist.base.trees import Leaf, Tree
from jaxdist.sparse import rowwise
from jaxdist.sparse.rows import RowSparse, after, at_rows, is_deferred
from jaxdist.state import find_states


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    inner: optax.GradientTransformationExtraArgs
    _plans: dict[Hashable, rowwise.Plan] = dataclasses.field(default_factory=dict)
    _checked: set[Hashable] = dataclasses.field(default_factory=set)

    def update(
        self, updates: Tree, state: Tree, params: Tree | None = None, **extra: Tree
    ) -> tuple[Tree, Tree]:
        leaves, structure = jax.tree.flatten(updates, is_leaf=is_deferred)
        if not any(map(is_deferred, leaves)):
            return self.inner.update(updates, state, params, **extra)
        if params is not None:
            trees.check_same_shapes("the gradients", updates, "params", params)
        plan = self.plan(updates, state, params, extra)
        merged = {i: plan.compact(leaf) for i, leaf in enumerate(leaves) if is_deferred(leaf)}
        grads = [merged[i][1] if i in merged else leaf for i, leaf in enumerate(leaves)]

        def rows_of(leaf: Leaf, place: int) -> jax.Array:
            if isinstance(leaf, RowSparse):  # a server's worker holds only the rows that it pulled
                return leaf.flat()[1]
            return at_rows(jnp.asarray(leaf), merged[place][0]).get()

        def touched(tree: Tree, places: Iterable[int | None]) -> Tree:
            whole, structure = jax.tree.flatten(tree, is_leaf=is_deferred)
            pairs = zip(whole, places, strict=False)
            return jax.tree.unflatten(
                structure, [rows_of(x, i) if i in merged else x for x, i in pairs]
            )

        some_state = touched(state, plan.layout)
        shown = (
            jax.tree.unflatten(structure, grads),
            some_state,
            touched(params, range(len(leaves))),
        )
        key = (structure, params is None, *map(np.shape, (*leaves, *grads)))
        if key not in self._checked:
            rowwise.check_blind_to_length(self.inner, (updates, state, params), shown, extra)
            self._checked.add(key)
        steps, stepped = self.inner.update(*shown, **extra)
        steps, stepped = jax.tree.leaves(steps), trees.keep_dtypes(stepped, some_state)
        indices = {i: after(merged[i][0], steps[i]) for i in merged}
        parts = zip(jax.tree.leaves(state), jax.tree.leaves(stepped), plan.layout, strict=True)
        new = [
            rows if i is None else at_rows(jnp.asarray(old), indices[i]).set(rows)
            for old, rows, i in parts
        ]
        for i in merged:
            steps[i] = RowSparse(indices[i], steps[i].astype(leaves[i].dtype), leaves[i].num_rows)
        return jax.tree.unflatten(structure, steps), jax.tree.unflatten(
            jax.tree.structure(state), new
        )

    def plan(self, grads: Tree, state: Tree, params: Tree, extra: dict[str, Tree]) -> rowwise.Plan:
        if found := find_states(state):
            raise ValueError(
                f"lazy was given {found[0].method}, which must see whole tables. Put lazy inside: "
                f"{found[0].method}(lazy(inner))."
            )
        leaves, structure = jax.tree.flatten(grads, is_leaf=is_deferred)
        key = (structure, params is None, *((is_deferred(x), np.shape(x)) for x in leaves))
        if key not in self._plans:
            self._plans[key] = rowwise.plan(self.inner, grads, params, extra)
        for leaf, place in zip(jax.tree.leaves(state), self._plans[key].layout, strict=True):
            if place is not None and np.shape(leaf)[:1] != leaves[place].shape[:1]:
                raise ValueError(
                    f"A RowSparse has num_rows={leaves[place].num_rows}, but its optimizer state "
                    f"has shape {np.shape(leaf)}. Pass gradients of the parameters given to init."
                )
        return self._plans[key]

    def __getstate__(self) -> dict[str, Tree]:
        return {"inner": self.inner, "_plans": {}}

    def __setstate__(self, state: dict[str, Tree]) -> None:
        self.__dict__.update(state, _checked=set())


def lazy(inner: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on the rows that `RowSparse` gradients touch, and on dense leaves as usual.

    Duplicate rows are merged first. Other rows and their state stay bit-identical, so momentum
    and weight decay pause for them. Step counts are global, as in PyTorch's SparseAdam. The state
    is `inner`'s own. Donate it and the parameters, and a step costs only the rows.

    Args:
        inner: An optax optimizer, with any clipping inside it. One that reads rows without a
            gradient, such as LAMB or Adafactor, is refused.

    Returns:
        An optimizer whose updates go through `optax.apply_updates` as a scatter.

    Examples:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> tx, table = jaxdist.lazy(optax.sgd(0.5)), jnp.ones(3)
        >>> grad = jaxdist.RowSparse(jnp.array([1]), jnp.array([2.0]), 3)
        >>> optax.apply_updates(table, tx.update(grad, tx.init(table))[0]).tolist()
        [1.0, 0.0, 1.0]
    """
    inner = arguments.transformation("inner", inner)
    if isinstance(getattr(inner.update, "__self__", None), Lazy):
        return inner
    return optax.GradientTransformationExtraArgs(also_abstract(inner.init), Lazy(inner).update)
