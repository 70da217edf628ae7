"""Copies of the weights in an optimizer's state, which must move when an exchange moves those.

A float32 master or schedule-free's z would otherwise pull its worker back on the next step. They
are told from anchors, such as DoG's starting point, by reading the optimizer's program.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxdist.base import trees
from jaxdist.base.trees import Tree
from jaxdist.rule import Context, Rule
from jaxdist.sparse import rows
from jaxdist.state import find_states

_PASS_ON = {
    *("broadcast_in_dim", "convert_element_type", "copy", "device_put", "pvary", "reshard"),
    *("reduce_precision", "select_n", "sharding_constraint", "stop_gradient"),
}
_POOL = ("reduce_", "dot_general")


class _Origin(NamedTuple):
    """The places of the inputs that a value is, has entries made from, and subtracts unscaled."""

    copies: frozenset[int] = frozenset()
    reads: frozenset[int] = frozenset()
    subtracts: frozenset[int] = frozenset()


class Copies(NamedTuple):
    """`places` maps those of the copies in a rule's local state to those of their parameters."""

    places: dict[int, int]

    def __bool__(self) -> bool:
        return bool(self.places)

    @classmethod
    def of(cls, rule: Rule, local: Tree, params: Tree, grads: Tree, context: Context) -> "Copies":
        if params is None or rows.sparse_paths(params) or not jax.tree.leaves(local):
            return cls({})
        nested, paths = find_states(local), trees.paths(local)
        made = {
            i: min(origin.copies)
            for i, origin in enumerate(_origins(rule.init_local, params))
            if origin.copies and not any(state.holds(paths[i], "center") for state in nested)
        }
        if not made:
            return cls({})

        def step(params: Tree, local: Tree, grads: Tree) -> Tree:
            update, local = rule.step(local, params, grads, context)
            return rows.densify(update, params), local

        results, count = _origins(step, params, local, grads), len(jax.tree.leaves(params))

        def leads(i: int, own: int) -> bool:
            update, stepped = results[own], results[count + i].reads - {count + i}
            return count + i in update.reads and bool(stepped or own in update.subtracts)

        return cls({i: own for i, own in made.items() if leads(i, own)})

    def follow(self, local: Tree, own: Tree, made: Tree, params: Tree) -> Tree:
        """`local`, after the worker has `made` that update where its optimizer gave `own`."""
        if not self:
            return local
        own, made = (jax.tree.leaves(trees.widen(rows.densify(x, params))) for x in (own, made))
        leaves, structure = jax.tree.flatten(local)
        for i, place in self.places.items():
            leaves[i] = (leaves[i] + (made[place] - own[place])).astype(leaves[i].dtype)
        return jax.tree.unflatten(structure, leaves)


def _origins(fn: Callable[..., Tree], *arguments: Tree) -> list[_Origin]:
    jaxpr = jax.make_jaxpr(fn)(*arguments).jaxpr
    places = [frozenset([place]) for place in range(len(jaxpr.invars))]
    return _follow(jaxpr, [_Origin(place, place) for place in places])


def _follow(jaxpr: Jaxpr, inputs: Sequence[_Origin]) -> list[_Origin]:
    known: dict[Var, _Origin] = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Var | Literal) -> _Origin:
        return _Origin() if isinstance(var, Literal) else known.get(var, _Origin())

    for eqn in jaxpr.eqns:
        results = _results(eqn, [*map(read, eqn.invars)])
        pairs = zip(eqn.outvars, results, strict=True)
        known.update((var, origin) for var, origin in pairs if trees.is_float(var.aval))
    return [*map(read, jaxpr.outvars)]


def _results(eqn: JaxprEqn, operands: list[_Origin]) -> list[_Origin]:
    name, bodies = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
    given, ends = operands[name == "cond" :], len(eqn.outvars)
    loops = name in ("scan", "while")
    if (
        bodies
        and not loops
        and (len(bodies[0].invars), len(bodies[0].outvars)) == (len(given), ends)
    ):
        return [*map(_any_of, zip(*(_follow(body, given) for body in bodies), strict=True))]
    merged = _any_of(operands)
    if name in _PASS_ON:
        return [merged] * ends
    subtracts = frozenset[int]()
    if name in ("neg", "sub"):
        subtracts = operands[-1].copies
    elif name == "add":
        subtracts = merged.subtracts
    return [
        _Origin() if name.startswith(_POOL) else _Origin(frozenset(), merged.reads, subtracts)
    ] * ends


def _any_of(origins: Sequence[_Origin]) -> _Origin:
    return _Origin(*(frozenset().union(*sets) for sets in zip(*origins, strict=True)))
