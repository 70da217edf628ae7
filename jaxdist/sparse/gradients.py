"""Row gradients of unmodified models."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxdist.base.trees import Leaf, Tree
from jaxdist.sparse.program import Patterns, Program, dense_use_error, find_tables
from jaxdist.sparse.rows import RowSparse, after, at_rows


def sparse_value_and_grad(
    fn: Callable[..., Tree], *, tables: Patterns, has_aux: bool = False
) -> Callable[..., tuple[Tree, Tree]]:
    """`jax.value_and_grad`, with the gradients of embedding tables as `RowSparse`.

    Args:
        fn: A function of the parameters, and of any other arguments, that returns a scalar. It may
            index a table, `jnp.take` from it or use an embedding layer, also under `vmap`, `jit`
            and `remat`.
        tables: The tables' paths in the parameters, joined by "/", or globs over them.
        has_aux: Whether `fn` returns a pair of the scalar and a tree of arrays.

    Returns:
        A function of the same arguments that returns the value and the gradients. It raises
        `ValueError` if a table's gradient is dense.

    Examples:
        >>> import jax.numpy as jnp, jaxdist
        >>> loss = lambda params, ids: params["table"][ids].sum()
        >>> grad = jaxdist.sparse_value_and_grad(loss, tables="table")
        >>> _, grads = grad({"table": jnp.ones((1000, 8))}, jnp.array([3, -1]))
        >>> grads["table"].indices.tolist(), grads["table"].rows.shape
        ([3, 999], (2, 8))
    """

    @functools.wraps(fn)
    def value_and_grad(params: Tree, *args: Tree, **kwargs: Tree) -> tuple[Tree, Tree]:
        names, leaves = find_tables(params, tables), jax.tree.leaves(params)
        program = Program(lambda params: fn(params, *args, **kwargs), params, names)

        def read(place: int, indices: jax.Array) -> jax.Array:
            return at_rows(jnp.asarray(leaves[place]), indices).get()

        indices = program.indices(leaves, read, lambda place, _: leaves[place])
        inputs = [read(i, indices[i]) if i in names else leaf for i, leaf in enumerate(leaves)]
        value, grads = row_gradients(program, inputs, indices, tables=leaves, has_aux=has_aux)
        return value, jax.tree.unflatten(jax.tree.structure(params), grads)

    return value_and_grad


def row_gradients(
    program: Program,
    inputs: list[Leaf],
    indices: dict[int, jax.Array],
    *,
    tables: list[Leaf] | None = None,
    has_aux: bool = False,
) -> tuple[Tree, list[Leaf]]:
    """Differentiates `program` on its rows. Given the `tables`, it may also read them whole."""

    def on_rows(inputs: list[Leaf]) -> Tree:
        def whole(place: int, user: str) -> jax.Array:
            if tables is None:
                return program.refuse_whole(place, user)
            return _without_gradient(program.tables[place], user, tables[place], inputs[place])

        return program(inputs, whole)

    value, grads = jax.value_and_grad(on_rows, has_aux=has_aux)(inputs)
    for i, rows in indices.items():
        rows = rows if tables is None else after(rows, (inputs[i], value))
        grads[i] = RowSparse(rows, grads[i], program.lengths[i])
    return value, grads


def _without_gradient(name: str, user: str, table: jax.Array, rows: jax.Array) -> jax.Array:
    """`table`, which raises if a gradient reaches it. `rows` makes autodiff look."""

    def backward(_: None, cotangent: Leaf) -> tuple[None, None]:
        if not isinstance(cotangent, jax.custom_derivatives.SymbolicZero):
            raise dense_use_error(name, user)
        return None, None

    guarded = jax.custom_vjp(lambda table, _: table)
    guarded.defvjp(lambda table, _: (table.value, None), backward, symbolic_zeros=True)
    return guarded(table, rows)
