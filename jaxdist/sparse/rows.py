"""Values that stand for a table without costing a table."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NoReturn

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from jaxdist.base import arguments, meshes, trees
from jaxdist.base.trees import Leaf, Tree
from jaxdist.kernel import shortcuts


def _not_random(*_: object) -> NoReturn:
    raise TypeError("The indices of a RowSparse are not a random key.")


# Indices are stored in an opaque dtype, for which JAX's public API has only keys. An optimizer, a
# norm or a psum that maps over the leaves then raises, instead of doing arithmetic on them.
_OPAQUE: Tree = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=_not_random,
    split=_not_random,
    random_bits=_not_random,
    fold_in=_not_random,
    name="jaxdist_rows",
    tag="RowSparse indices: put the whole optimizer inside jaxdist.lazy, or call to_dense()",
)


def _seal(indices: Leaf) -> jax.Array:
    return jax.random.wrap_key_data(
        jnp.asarray(indices).astype(jnp.uint32)[..., None], impl=_OPAQUE
    )


class Deferred:
    """A leaf of a gradient or an update that is not an array, but can be added to one."""

    __array_ufunc__ = None  # so that NumPy, too, leaves `array + self` to __radd__
    shape: tuple[int, ...]

    def __radd__(self, table: Leaf) -> jax.Array:
        raise NotImplementedError


@jax.tree_util.register_pytree_with_keys_class
class RowSparse(Deferred):
    """A table that is zero but for some rows. Adding it to an array is a scatter.

    It is a pytree. Duplicate indices add up, and one outside [0, `num_rows`) is padding.

    Args:
        indices: Integer row numbers, of any shape.
        rows: One row for each index: its shape starts with the shape of `indices`.
        num_rows: The table's length.

    Examples:
        >>> import jax.numpy as jnp, jaxdist
        >>> sparse = jaxdist.RowSparse(jnp.array([2, 2, -1]), jnp.array([1.0, 2.0, 9.0]), 4)
        >>> (jnp.ones(4) + sparse).tolist()
        [1.0, 1.0, 4.0, 1.0]
    """

    def __init__(self, indices: Leaf, rows: Leaf, num_rows: int) -> None:
        self.num_rows = arguments.whole_number("num_rows", num_rows, minimum=0)
        if num_rows >= 2**31:
            raise ValueError(f"num_rows={num_rows:,} is beyond 32-bit indices. Split the table.")
        indices = indices if isinstance(indices, jax.Array) else np.asarray(indices)
        if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
            raise TypeError(f"indices must be integers, but are {indices.dtype}. Cast them.")
        if indices.dtype.itemsize > 4:  # a large one must not wrap into range
            indices = (indices < num_rows) * (indices >= 0) * (indices + 1) - 1
        self.rows = jnp.asarray(rows)
        if self.rows.shape[: indices.ndim] != indices.shape or not trees.is_float(self.rows):
            raise ValueError(
                f"rows must hold a floating-point row for each index, but is {self.rows.dtype} of "
                f"shape {self.rows.shape}, for indices of shape {indices.shape}."
            )
        self._sealed = _seal(indices)

    @property
    def indices(self) -> jax.Array:
        return jax.random.key_data(self._sealed)[..., 0].astype(jnp.int32)

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (self.num_rows, *self.rows.shape[self._sealed.ndim :])

    @property
    def dtype(self) -> np.dtype:
        return self.rows.dtype

    def flat(self) -> tuple[jax.Array, jax.Array]:
        """The indices as a vector, with `num_rows` for padding, and their rows."""
        indices = self.indices.reshape(-1)
        real = (indices >= 0) & (indices < self.num_rows)
        rows = self.rows.reshape(indices.size, *self.shape[1:])
        return jnp.where(real, indices, self.num_rows), rows

    def to_dense(self) -> jax.Array:
        """The whole table."""
        return (trees.widen(jnp.zeros_like(self.rows, shape=self.shape)) + self).astype(self.dtype)

    def __radd__(self, table: Leaf) -> jax.Array:
        if np.shape(table) != self.shape:
            raise ValueError(
                f"Cannot add a RowSparse of shape {self.shape} to a table of {np.shape(table)}."
            )
        table, (indices, rows) = jnp.asarray(table), self.flat()
        return at_rows(table, indices).add(rows.astype(table.dtype)) if table.size else table

    def __repr__(self) -> str:
        return f"RowSparse(rows={self.rows!r}, num_rows={self.num_rows})"

    def tree_flatten_with_keys(self) -> tuple[Tree, int]:
        key = jax.tree_util.GetAttrKey
        return ((key("indices"), self._sealed), (key("rows"), self.rows)), self.num_rows

    @classmethod
    def tree_unflatten(cls, num_rows: int, children: Tree) -> "RowSparse":
        self = object.__new__(cls)
        self.num_rows, (self._sealed, self.rows) = num_rows, children
        return self

    def __reduce__(self) -> tuple[Tree, ...]:
        return RowSparse, (np.asarray(self.indices), np.asarray(self.rows), self.num_rows)


@jax.tree_util.register_pytree_node_class
class Replacement(Deferred):
    """The update that turns a table into `table`.

    A `cond` cannot return rows from one branch and a dense update from the other, but it can
    return the table from both.
    """

    def __init__(self, table: jax.Array, seal: jax.Array | None = None) -> None:
        self.table, self._seal = table, _seal(0) if seal is None else seal

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.table.shape

    def __radd__(self, table: Leaf) -> jax.Array:
        return self.table

    def tree_flatten(self) -> tuple[Tree, None]:
        return (self.table, self._seal), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Tree) -> "Replacement":
        return cls(*children)


class at_rows:
    """`table.at[indices]` for `RowSparse.flat` indices, without the test for negative ones.

    On Explicit axes the table keeps its sharding, and every device has all of the rows.
    """

    def __init__(self, table: jax.Array, indices: jax.Array) -> None:
        self._table, self._indices = table, indices

    def get(self) -> jax.Array:
        return self._apply("get", jax.P())

    def add(self, rows: jax.Array) -> jax.Array:
        return self._apply("add", meshes.typed_spec(self._table), rows)

    def set(self, rows: jax.Array) -> jax.Array:
        return self._apply("set", meshes.typed_spec(self._table), rows)

    def _apply(self, action: str, spec: jax.P, *rows: jax.Array) -> jax.Array:
        operands = self._table, self._indices, *rows
        apply = functools.partial(shortcuts.on_rows, action)
        return meshes.on_auto_axes(apply, *operands, out_specs=spec)


def after(indices: jax.Array, reads: Tree) -> jax.Array:
    """`indices`, made to depend on `reads`: XLA scatters in place only after every read."""
    firsts = [x.reshape(-1)[0] for x in jax.tree.leaves(reads) if x.size and trees.is_float(x)]
    return indices + sum(((x > 0) & (x < 0)).astype(indices.dtype) for x in firsts)


def is_deferred(node: object) -> bool:
    return isinstance(node, Deferred)


def sparse_paths(tree: Tree) -> list[str]:
    leaves = trees.by_path(tree, is_leaf=is_deferred)
    return [trees.spell(path) for path, leaf in leaves.items() if is_deferred(leaf)]


@contextlib.contextmanager
def explaining(grads: Tree) -> Iterator[None]:
    """Says what to do when an optimizer chokes on rows."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if (tables := sparse_paths(grads)) and "lazy" not in str(error):
            error.add_note(f"Leaf {tables[0]} is a RowSparse. Wrap the optimizer in jaxdist.lazy.")
        raise


def refuse_codec(tree: Tree) -> None:
    if tables := sparse_paths(tree):
        raise ValueError(
            f"Leaf {tables[0]} is a RowSparse, and a codec's residual would cost the whole table "
            "on every step. Pass codec=None, so that rows travel as they are, or use the codec "
            "with local_sgd or diloco."
        )


def map_deferred(fn: Callable[..., Leaf], tree: Tree, *rest: Tree) -> Tree:
    """Maps over the leaves that are not arrays, and leaves the others alone."""
    return jax.tree.map(
        lambda x, *others: fn(x, *others) if is_deferred(x) else x, tree, *rest, is_leaf=is_deferred
    )


def densify(update: Tree, params: Tree) -> Tree:
    def dense(leaf: Leaf, table: jax.Array) -> jax.Array:
        if isinstance(leaf, RowSparse):
            return trees.wide_zeros(table) + leaf
        return trees.widen(leaf.table) - trees.widen(table)

    return map_deferred(dense, update, params)


def settle(update: Tree, params: Tree, like: Tree) -> Tree:
    """Applies `update` now to the tables, which are the leaves that are deferred in `like`."""

    def applied(twin: Leaf, leaf: Leaf, table: jax.Array) -> Leaf:
        return Replacement((table + leaf).astype(table.dtype)) if is_deferred(twin) else leaf

    return jax.tree.map(applied, like, update, params, is_leaf=is_deferred)


def unsettle(settled: Tree, steps: Tree, params: Tree) -> tuple[Tree, Tree]:
    """`params` and a dense update, given the tables' dense `steps`. It reads no old table."""

    def update(leaf: Leaf, step: jax.Array) -> jax.Array:
        return step if is_deferred(leaf) else leaf

    def before(leaf: Leaf, step: jax.Array, table: jax.Array) -> jax.Array:
        return trees.widen(leaf.table) - step if is_deferred(leaf) else table

    each = functools.partial(jax.tree.map, is_leaf=is_deferred)
    return each(before, settled, steps, params), each(update, settled, steps)


def no_change(shapes: Tree, params: Tree) -> Tree:
    """An update that has these shapes and does nothing."""

    def nothing(leaf: Leaf, table: jax.Array) -> Leaf:
        if isinstance(leaf, RowSparse):
            rows = jnp.zeros(leaf.rows.shape, leaf.dtype)
            return RowSparse(jnp.full(leaf._sealed.shape, -1), rows, leaf.num_rows)
        return Replacement(table) if is_deferred(leaf) else jnp.zeros_like(table)

    return jax.tree.map(nothing, shapes, params, is_leaf=is_deferred)


def concatenate(parts: list[RowSparse]) -> RowSparse:
    indices, rows = zip(*(part.flat() for part in parts), strict=True)
    return RowSparse(jnp.concatenate(indices), jnp.concatenate(rows), parts[0].num_rows)


def with_equal_rows(*branches: Callable[[], Tree]) -> list[Callable[[], Tree]]:
    """Pads the `RowSparse` results of each branch to the longest that any of them returns."""
    shapes = [jax.eval_shape(branch) for branch in branches]

    def pad(leaf: Leaf, *twins: Leaf) -> Leaf:
        if not isinstance(leaf, RowSparse):
            return leaf
        missing = max(math.prod(twin._sealed.shape) for twin in twins) - leaf.indices.size
        rows = jnp.zeros((missing, *leaf.shape[1:]), leaf.dtype)
        return concatenate([leaf, RowSparse(jnp.full(missing, -1), rows, leaf.num_rows)])

    return [lambda branch=branch: map_deferred(pad, branch(), *shapes) for branch in branches]  # type: ignore[misc]
