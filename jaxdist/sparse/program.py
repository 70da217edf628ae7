"""A traced function, rerun with rows in place of its tables.

It runs twice: once to find the indices of every lookup, which XLA prunes to just that, and once on
the rows that they name. So each table is read by one gather, and is no input to autodiff.
"""

import dataclasses
import fnmatch
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

from jaxdist.base import meshes, trees
from jaxdist.base.trees import Tree
from jaxdist.sparse.lookups import Lookup, as_lookup

Value: TypeAlias = Any  # of a variable: an array, a `_Table`, or `_UNKNOWN`
Patterns: TypeAlias = str | Sequence[str]

_CALLS = {"jit", "pjit", "closed_call", "core_call"}
_REMATS = {"remat2", "checkpoint"}
_ENTRYWISE = {"convert_element_type", "copy", "name", "pvary", "reduce_precision"}
_PLACING = {"mesh_cast", "reshard", "sharding_constraint"}  # of the table, not of its rows
_UNKNOWN = object()


def find_tables(params: Tree, patterns: Patterns) -> dict[int, str]:
    """The paths that `patterns` match, by their place among the leaves of `params`."""
    given = [patterns] if isinstance(patterns, str) else patterns
    if not (isinstance(given, Sequence) and given and all(isinstance(p, str) for p in given)):
        raise TypeError(f"tables must be a path or glob, or a list of them, but got {patterns!r}.")
    rows = [i for i, leaf in enumerate(jax.tree.leaves(params)) if np.ndim(leaf)]
    paths, shorter = (
        {i: "/".join(spelled[i]) for i in rows}
        for spelled in (trees.paths(params), trees.paths_without_value(params))
    )
    found: dict[int, str] = {}
    for pattern in given:
        hits = {
            i: paths[i]
            for i in rows  # a field called `value` may be left out
            if any(p == pattern or fnmatch.fnmatchcase(p, pattern) for p in (paths[i], shorter[i]))
        }
        if not hits:
            raise ValueError(
                f"The pattern {pattern!r} in tables matches no parameter that has rows. Use one of "
                f"these paths, or a glob over them: {list(paths.values())[:40]}."
            )
        found.update(hits)
    return dict(sorted(found.items()))


class _Table(NamedTuple):
    """A table, and the entry-wise equations that it has been through."""

    place: int
    through: tuple[JaxprEqn, ...] = ()

    def whole(self, values: jax.Array) -> jax.Array:
        for eqn in self.through:
            with eqn.ctx.manager:
                values = eqn.primitive.bind(values, **eqn.params)
        return values

    def rows(self, values: jax.Array) -> jax.Array:
        for eqn in (eqn for eqn in self.through if eqn.primitive.name not in _PLACING):
            unplaced = {"sharding": None} if "sharding" in eqn.params else {}
            values = eqn.primitive.bind(values, **eqn.params | unplaced)
        return values


# Given a table's place and what wants it whole, returns it or raises.
Whole: TypeAlias = Callable[[int, str], jax.Array]


class Program:
    """`fn(params)`, traced. The tables in `params` may be abstract."""

    def __init__(self, fn: Callable[[Tree], Tree], params: Tree, tables: dict[int, str]) -> None:
        self.tables = tables
        self.lengths = {place: len(jax.tree.leaves(params)[place]) for place in tables}
        self._traced, self._outputs = jax.make_jaxpr(fn, return_shape=True)(params)

    def indices(
        self, leaves: Sequence[Value], read: Callable[[int, jax.Array], jax.Array], whole: Whole
    ) -> dict[int, jax.Array]:
        """The rows that each table's lookups take, end to end."""
        found = {place: [jnp.zeros(0, jnp.int32)] for place in self.tables}

        def fetch(place: int, lookup: Lookup) -> jax.Array:
            found[place].append(lookup.indices)
            return read(place, lookup.indices)

        self._run(leaves, _Interpreter(self.tables, fetch, whole, rehearsal=True))
        return {place: jnp.concatenate(parts) for place, parts in found.items()}

    def __call__(self, leaves: Sequence[Value], whole: Whole) -> Tree:
        """The function's result, given the rows of `indices` as the tables' leaves."""
        used = dict.fromkeys(self.tables, 0)

        def fetch(place: int, lookup: Lookup) -> jax.Array:
            used[place] += lookup.indices.size
            return leaves[place][used[place] - lookup.indices.size : used[place]]

        results = self._run(leaves, _Interpreter(self.tables, fetch, whole, rehearsal=False))
        return jax.tree.unflatten(jax.tree.structure(self._outputs), results)

    def refuse_whole(self, place: int, user: str) -> jax.Array:
        """A `Whole` for workers that have only rows."""
        raise dense_use_error(self.tables[place], user)

    def _run(self, leaves: Sequence[Value], interpreter: "_Interpreter") -> list[Value]:
        inputs = [_Table(i) if i in self.tables else leaf for i, leaf in enumerate(leaves)]
        return interpreter.arrays(interpreter.run(self._traced, inputs), "the function's result")


@dataclasses.dataclass(frozen=True)
class _Interpreter:
    names: dict[int, str]
    fetch: Callable[[int, Lookup], jax.Array]
    whole: Whole
    rehearsal: bool
    mesh: AbstractMesh = dataclasses.field(default_factory=jax.sharding.get_abstract_mesh)

    def run(self, program: Jaxpr | ClosedJaxpr, inputs: Sequence[Value]) -> list[Value]:
        jaxpr: Any = getattr(program, "jaxpr", program)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        values.update(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))

        def read(variables: Sequence[Any]) -> list[Value]:
            return [v.val if isinstance(v, Literal) else values[v] for v in variables]

        for eqn in jaxpr.eqns:
            with eqn.ctx.manager:
                values.update(zip(eqn.outvars, self._apply(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def arrays(self, values: Sequence[Value], user: str) -> list[Value]:
        return [x.whole(self.whole(x.place, user)) if isinstance(x, _Table) else x for x in values]

    def _apply(self, eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
        name, params = eqn.primitive.name, eqn.params
        tables = [x for x in inputs if isinstance(x, _Table)]
        unknown = any(x is _UNKNOWN for x in inputs)
        # Prints and writes must happen once. Naming a mapped axis is no such effect.
        acts = self.rehearsal and any(type(e).__name__ != "NamedAxisEffect" for e in eqn.effects)

        if name in _CALLS | _REMATS and (tables or acts or unknown):
            body = params.get("jaxpr") or params["call_jaxpr"]
            if name in _CALLS or self.rehearsal:
                return self.run(body, inputs)
            return self._rematerialised(eqn, body, inputs)
        if tables and name in _ENTRYWISE | _PLACING:
            return [tables[0]._replace(through=(*tables[0].through, eqn))]
        if tables and tables[0] is inputs[0] and name in ("gather", "dynamic_slice") and unknown:
            raise ValueError(
                f"The indices into table {self.names[tables[0].place]!r} come from a Ref or a "
                "callback, which cannot be followed. Compute them first, and pass them in."
            )
        if acts or unknown:
            return [_UNKNOWN] * len(eqn.outvars)
        if len(tables) == 1 and tables[0] is inputs[0]:
            operands = [meshes.typed_as(x, P()) for x in inputs[1:]]
            if lookup := as_lookup(eqn, operands):
                return [self._look_up(eqn, tables[0], lookup)]
        result = eqn.primitive.bind(
            *self.arrays(inputs, name), **eqn.primitive.get_bind_params(params)
        )
        return result if eqn.primitive.multiple_results else [result]

    def _look_up(self, eqn: JaxprEqn, table: _Table, lookup: Lookup) -> jax.Array:
        # The equation may be on Auto axes where the tables' caller is on Explicit ones.
        with jax.sharding.use_abstract_mesh(self.mesh):
            indices = meshes.typed_as(lookup.indices, P())
            rows = self.fetch(table.place, lookup._replace(indices=indices))
        result: Any = eqn.outvars[0].aval
        found = lookup.finish(table.rows(meshes.typed_as(rows, P())))
        return meshes.typed_as(found, result.sharding.spec)

    def _rematerialised(self, eqn: JaxprEqn, body: Jaxpr, inputs: list[Value]) -> list[Value]:
        def block() -> list[Value]:
            return self.arrays(self.run(body, inputs), "a checkpointed function's result")

        prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
        return jax.checkpoint(block, prevent_cse=prevent_cse, policy=eqn.params["policy"])()


def dense_use_error(table: str, user: str) -> ValueError:
    return ValueError(
        f"Table {table!r} is used whole, by {user}, so its gradient is dense or cannot be "
        "followed. Tied output weights and penalties on the whole table do this, as does passing "
        "it into a scan, a cond or a custom derivative. Look the rows up first and use those, "
        "or leave it out of tables."
    )
