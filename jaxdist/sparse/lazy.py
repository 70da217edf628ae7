"""Running an optimizer on the touched rows alone."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist import arguments, trees
from jaxdist.sparse import rowwise
from jaxdist.sparse.merging import merge_duplicates
from jaxdist.sparse.rows import RowSparse, after, at_rows, is_deferred
from jaxdist.state import find_states
from jaxdist.trees import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Lazy:
    inner: optax.GradientTransformationExtraArgs
    _layouts: dict[Any, list[int | None]] = dataclasses.field(default_factory=dict)

    def update(
        self, updates: Tree, state: Tree, params: Tree | None = None, **extra: Any
    ) -> tuple[Tree, Tree]:
        leaves, structure = jax.tree.flatten(updates, is_leaf=is_deferred)
        if not any(map(is_deferred, leaves)):
            return self.inner.update(updates, state, params, **extra)
        if params is not None:
            trees.check_same_shapes("the gradients", updates, "params", params)
        layout = self.layout(updates, state, params, extra)
        merged = {i: merge_duplicates(leaf) for i, leaf in enumerate(leaves) if is_deferred(leaf)}
        grads = [merged[i][1] if i in merged else leaf for i, leaf in enumerate(leaves)]

        def touched(tree: Tree, places: Any) -> Tree:
            pairs = zip(jax.tree.leaves(tree), places, strict=False)
            taken = [
                at_rows(jnp.asarray(x), merged[i][0]).get() if i in merged else x for x, i in pairs
            ]
            return jax.tree.unflatten(jax.tree.structure(tree), taken)

        some_state = touched(state, layout)
        steps, stepped = self.inner.update(
            jax.tree.unflatten(structure, grads),
            some_state,
            touched(params, range(len(leaves))),
            **extra,
        )
        steps, stepped = jax.tree.leaves(steps), trees.keep_dtypes(stepped, some_state)
        indices = {i: after(merged[i][0], steps[i]) for i in merged}
        parts = zip(jax.tree.leaves(state), jax.tree.leaves(stepped), layout, strict=True)
        new = [
            rows if i is None else at_rows(jnp.asarray(old), indices[i]).set(rows)
            for old, rows, i in parts
        ]
        for i in merged:
            steps[i] = RowSparse(indices[i], steps[i].astype(leaves[i].dtype), leaves[i].num_rows)
        return jax.tree.unflatten(structure, steps), jax.tree.unflatten(
            jax.tree.structure(state), new
        )

    def layout(
        self, grads: Tree, state: Tree, params: Tree, extra: dict[str, Any]
    ) -> list[int | None]:
        """For each leaf of `state`, the place of the table whose rows it follows, or None."""
        if found := find_states(state):
            raise ValueError(
                f"lazy was given {found[0].method}, which must see whole tables. Put lazy inside: "
                f"{found[0].method}(lazy(inner))."
            )
        leaves, structure = jax.tree.flatten(grads, is_leaf=is_deferred)
        key = (structure, params is None, *((is_deferred(x), np.shape(x)) for x in leaves))
        if key not in self._layouts:
            self._layouts[key] = rowwise.row_state(self.inner, grads, params, extra)
        for leaf, place in zip(jax.tree.leaves(state), self._layouts[key], strict=True):
            if place is not None and np.shape(leaf)[:1] != leaves[place].shape[:1]:
                raise ValueError(
                    f"A RowSparse has num_rows={leaves[place].num_rows}, but its optimizer state has "
                    f"shape {np.shape(leaf)}. Pass gradients of the parameters given to init."
                )
        return self._layouts[key]

    def __getstate__(self) -> dict[str, Any]:
        return {"inner": self.inner, "_layouts": {}}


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

    Example:
        >>> import jax.numpy as jnp, jaxdist, optax
        >>> tx, table = jaxdist.lazy(optax.sgd(0.5)), jnp.ones(3)
        >>> grad = jaxdist.RowSparse(jnp.array([1]), jnp.array([2.0]), 3)
        >>> optax.apply_updates(table, tx.update(grad, tx.init(table))[0]).tolist()
        [1.0, 0.0, 1.0]
    """
    inner = arguments.transformation("inner", inner)
    if isinstance(getattr(inner.update, "__self__", None), Lazy):
        return inner
    return optax.GradientTransformationExtraArgs(inner.init, Lazy(inner).update)
