"""A Hogwild step as reads and writes of numbered buffers, whatever memory holds those."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist import extras
from jaxdist.base import trees
from jaxdist.base.trees import Count, Leaf, Tree
from jaxdist.clock import set_clock
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rowwise
from jaxdist.sparse.gradients import row_gradients
from jaxdist.sparse.program import Patterns, Program, find_tables
from jaxdist.sparse.rows import RowSparse, is_deferred


class Write(NamedTuple):
    """Parameters get `values` added. Optimizer state goes from `old` to `values`."""

    indices: jax.Array | None
    values: jax.Array
    old: jax.Array | None = None


# By buffer. Indices of None mean all of it.
Reads: TypeAlias = dict[int, jax.Array | None]
Values: TypeAlias = dict[int, jax.Array]
Writes: TypeAlias = dict[int, Write]


class Memory(NamedTuple):
    """`read(carry, reads) -> (carry, values)` and `write(carry, writes) -> carry`, both traced."""

    read: Callable[[Tree, Reads], tuple[Tree, dict[int, jax.Array]]]
    write: Callable[[Tree, Writes], Tree]


class RowStep:
    """The buffers are the parameters, then the optimizer state that follows their rows.

    The rest of the state, such as step counts, is `private`: a dict by place among its leaves.
    """

    def __init__(self, rule: Rule, inner: optax.GradientTransformation, like: Tree) -> None:
        self._rule, self._inner, self._lazy = rule, inner, inner.update.__self__
        self._like, self._state = like, jax.eval_shape(inner.init, like)
        self._leaves = jax.tree.leaves(like)
        owners = rowwise.owners(inner, like)
        self._buffer_of = {i: len(self._leaves) + n for n, i in enumerate(owners)}
        self._owner_of = {i: i for i in range(len(self._leaves))}
        self._owner_of |= {buffer: owners[i] for i, buffer in self._buffer_of.items()}
        self.state_key = (jax.tree.structure(self._state), tuple(owners))
        # By their number among the shared state, the places of the leaves of 0-d parameters.
        self.scalars = {n: i for n, i in enumerate(owners) if not self._leaves[owners[i]].ndim}

    def init(self, params: Tree) -> tuple[list[jax.Array], dict[int, jax.Array]]:
        """The shared state's buffers, and the private state."""
        return self.split(self._inner.init(params))

    def split(self, state: Tree) -> tuple[list[jax.Array], dict[int, jax.Array]]:
        leaves = jax.tree.leaves(trees.keep_dtypes(state, state))
        private = {i: leaf for i, leaf in enumerate(leaves) if i not in self._buffer_of}
        return [leaves[i] for i in self._buffer_of], private

    def join(self, shared: list[Leaf], private: Values) -> Tree:
        """The inverse of `split`."""
        leaves = {**private, **dict(zip(self._buffer_of, shared, strict=True))}
        state = jax.tree.unflatten(jax.tree.structure(self._state), map(leaves.get, sorted(leaves)))
        return trees.keep_dtypes(state, self._state)

    def init_private(self, parameters: list[np.ndarray]) -> Values:
        params = jax.tree.unflatten(jax.tree.structure(self._like), parameters)
        return jax.jit(lambda params: self.init(trees.keep_dtypes(params, self._like))[1])(params)

    def reads(self, indices: Values) -> Reads:
        """What a step needs, given the rows of each leaf that is a table."""
        return {buffer: indices.get(owner) for buffer, owner in self._owner_of.items()}

    def writes(
        self,
        values: Values,
        private: Tree,
        grads: list[Leaf],
        context: Context,
        clock: Count | None,
    ) -> tuple[Writes, Tree]:
        """Steps on `values`, as read. A leaf whose gradient is None is left alone."""
        given = [
            jnp.zeros_like(like) if g is None else g
            for g, like in zip(grads, self._leaves, strict=True)
        ]
        structure: Tree = jax.tree.structure(self._like)
        indices: dict[int, jax.Array] = {}
        if any(map(is_deferred, given)):
            plan = self._lazy.plan(
                structure.unflatten(given), self._state, self._like, {**context.extra}
            )
            for i in filter(lambda i: is_deferred(given[i]), range(len(given))):
                indices[i], given[i] = plan.compact(given[i])

        params = [values[i].astype(like.dtype) for i, like in enumerate(self._leaves)]
        state = [
            private[i] if i in private else values[self._buffer_of[i]].astype(like.dtype)
            for i, like in enumerate(jax.tree.leaves(self._state))
        ]
        before = set_clock(jax.tree.unflatten(jax.tree.structure(self._state), state), clock)
        update, new = self._rule.step(
            before, structure.unflatten(params), structure.unflatten(given), context
        )
        steps, new = jax.tree.leaves(update), jax.tree.leaves(trees.keep_dtypes(new, before))
        dense = self._rule.send(
            None, {i: u for i, u in enumerate(steps) if i not in indices}, None, context
        )

        writes = {
            i: Write(indices.get(i), dense.get(i, u).astype(values[i].dtype))
            for i, u in enumerate(steps)
        }
        for i, buffer in self._buffer_of.items():
            old = values[buffer]
            writes[buffer] = Write(
                indices.get(self._owner_of[buffer]), new[i].astype(old.dtype), old
            )
        writes = {
            buffer: w for buffer, w in writes.items() if grads[self._owner_of[buffer]] is not None
        }
        return writes, {i: new[i] for i in private}

    def train(
        self,
        memory: Memory,
        state: tuple[Tree, Tree],
        loss_fn: Callable[[Tree], jax.Array],
        tables: Patterns | None,
        context: Context,
        clock: Count | None,
    ) -> tuple[Tree, Tree, jax.Array]:
        """One step on `loss_fn(params)`: one read of all that it needs, and one write."""
        carry, private = state
        names = {} if tables is None else find_tables(self._like, tables)
        program = Program(loss_fn, self._like, names)

        def read(place: int, rows: jax.Array | None = None) -> jax.Array:
            return memory.read(carry, {place: rows})[1][place].astype(self._leaves[place].dtype)

        # XLA drops these reads, unless an index depends on the model itself.
        leaves = [None if i in names else read(i) for i in range(len(self._leaves))]
        indices = program.indices(leaves, read, program.refuse_whole)
        carry, values = memory.read(carry, self.reads(indices))
        inputs = [values[i].astype(like.dtype) for i, like in enumerate(self._leaves)]
        loss, grads = row_gradients(program, inputs, indices)
        writes, private = extras.offering(
            {"value": loss},
            lambda extra: self.writes(values, private, grads, replace(context, extra=extra), clock),
        )
        return memory.write(carry, writes), private, loss

    def leaves_of(self, grads: Tree) -> list[Leaf]:
        """A user's gradients in the order of the buffers, checked."""
        found = trees.by_path(grads, lambda x: x is None or is_deferred(x))

        def if_given(path: trees.Path, like: Leaf) -> Leaf:
            return (
                None if any(found.get(path[:n], 0) is None for n in range(len(path) + 1)) else like
            )

        wanted = trees.map_with_path(if_given, self._like)
        trees.check_same_shapes("the gradients", grads, "the parameters", wanted)
        trees.check_floats("the gradients", grads)
        return [found.get(path) for path in trees.by_path(self._like)]


def rows_of(grads: list[Leaf]) -> dict[int, jax.Array]:
    return {i: g.flat()[0] for i, g in enumerate(grads) if isinstance(g, RowSparse)}
