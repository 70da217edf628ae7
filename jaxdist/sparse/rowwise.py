"""Deciding, from its traced program, whether an optimizer can step on some rows alone.

It can if a row's result depends on other rows only through sums to which a row with no gradient
adds nothing. Reading the program, instead of trying it, sees through a warm-up.
"""

import enum
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxdist.base import trees
from jaxdist.base.trees import Leaf, Tree
from jaxdist.sparse.merging import merge_duplicates
from jaxdist.sparse.rows import RowSparse, is_deferred


class _Untouched(enum.IntEnum):
    """What a value holds in the rows that have no gradient."""

    ZERO = 0
    SAME = 1
    OWN = 2


_KEEP_ZERO = {
    *("abs", "add", "add_any", "broadcast_in_dim", "conj", "convert_element_type", "copy", "imag"),
    *("integer_pow", "neg", "pvary", "real", "reduce_max", "reduce_sum", "reshape", "sign"),
    *("sqrt", "square", "squeeze", "stop_gradient", "sub", "tanh", "transpose"),
}
_ONLY_SHAPES = {"broadcast_in_dim", "convert_element_type", "jit", "pvary", "reshape", "squeeze"}
_IDEMPOTENT = {"reduce_and", "reduce_max", "reduce_min", "reduce_or"}
_MIXING = (
    *("all_", "conv_", "cum", "fft", "gather", "geqrf", "pmax", "pmin", "ppermute", "psum", "qr"),
    *("reduce_window", "rev", "scan", "scatter", "sort", "svd", "while"),
)
_WINDOWED = (
    optax.MultiStepsState,
    optax.ApplyEvery,
    optax.contrib.ScheduleFreeState,
    optax.contrib.SAMState,
)


class _Refusal(Exception):
    pass


class Plan(NamedTuple):
    """How an optimizer steps by rows.

    Attributes:
        layout: For each leaf of its state, the place of the table whose rows it follows, or None.
        linear: Whether it only scales a table's gradient, so that duplicates need no merging.
    """

    layout: list[int | None]
    linear: bool

    def compact(self, grad: RowSparse) -> tuple[jax.Array, jax.Array]:
        """The indices and the rows to step on."""
        return grad.flat() if self.linear and grad.dtype.itemsize >= 4 else merge_duplicates(grad)


def owners(inner: optax.GradientTransformation, params: Tree) -> dict[int, int]:
    """By place, the leaves of `inner`'s state that follow a parameter's rows, or a 0-d one."""
    leaves, state = jax.tree.leaves(params), trees.by_path(jax.eval_shape(inner.init, params))
    found = {}
    for scalars in {x.ndim == 0 for x in leaves}:  # apart, since scalars must be given an axis
        places = (i for i, x in enumerate(leaves) if (x.ndim == 0) == scalars)
        lengths = dict(zip(places, _markers(leaves), strict=False))
        marked = trees.by_path(jax.eval_shape(inner.init, _resized(params, lengths)))
        for i, (path, leaf) in enumerate(state.items()):
            owner, _ = _layout(np.shape(marked.get(path, 0)), lengths)
            if owner is not None and leaf.shape[:1] == leaves[owner].shape[:1]:
                found[i] = owner
    return dict(sorted(found.items()))


def check_blind_to_length(
    inner: optax.GradientTransformationExtraArgs, whole: Tree, shown: Tree, extra: dict[str, Leaf]
) -> None:
    """Raises unless `inner` does to the `shown` arguments, of some rows, as to the `whole`."""

    def operations(jaxpr: Jaxpr) -> Iterator[str]:
        for eqn in jaxpr.eqns:
            yield from {eqn.primitive.name} - _ONLY_SHAPES
            for body in jaxprs_in_params(eqn.params):
                yield from operations(body)

    def program(*arguments: Tree) -> list[str]:
        def update(grads: Tree, state: Tree, params: Tree) -> Tree:
            return inner.update(grads, state, params, **extra)

        return list(operations(jax.make_jaxpr(update)(*_resized(arguments, {})).jaxpr))

    if program(*whole) != program(*shown):
        raise ValueError(
            "The optimizer inside lazy decides something by a table's size, as a mask function "
            "may, but it is shown only the rows that have a gradient. Pass the mask as a tree of "
            "booleans, made from the parameters beforehand."
        )


def _markers(leaves: list[Leaf]) -> Iterator[int]:
    """Prime lengths that no axis shares. Given to a table, one marks its rows in any shape."""
    axes = math.prod({length for leaf in leaves for length in np.shape(leaf) if length})
    return (n for n in itertools.count(10_007) if axes % n and all(n % d for d in range(2, 999)))


def _resized(tree: Tree, lengths: dict[int, int]) -> Tree:
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_deferred)
    shapes = [
        (lengths[i], *x.shape[1:]) if i in lengths else np.shape(x) for i, x in enumerate(leaves)
    ]
    return jax.tree.unflatten(
        structure, map(jax.ShapeDtypeStruct, shapes, map(trees.dtype_of, leaves))
    )


def _layout(shape: tuple[int, ...], lengths: dict[int, int]) -> tuple[int | None, tuple[int, ...]]:
    for place, length in lengths.items():
        if shape[:1] == (length,):
            return place, shape[1:]
    return None, shape


def plan(
    inner: optax.GradientTransformationExtraArgs, grads: Tree, params: Tree, extra: dict[str, Leaf]
) -> Plan:
    """Raises ValueError if `inner` cannot step by rows on the tables in `grads`."""
    leaves = jax.tree.leaves(grads, is_leaf=is_deferred)
    tables, primes = [i for i, leaf in enumerate(leaves) if is_deferred(leaf)], _markers(leaves)
    try:
        first, second = (
            _Trace(inner, grads, params, extra, dict(zip(tables, primes, strict=False)))
            for _ in range(2)
        )
        if first.constants != second.constants or first.state != second.state:
            raise _Refusal("its step or its state depends on the number of rows")
    except _Refusal as refusal:
        names = [
            trees.spell(p) for p, x in trees.by_path(grads, is_deferred).items() if is_deferred(x)
        ]
        raise ValueError(
            f"The optimizer inside lazy cannot step by rows on table {', '.join(names)}: "
            f"{refusal}. LAMB, LARS and Adafactor are of this kind. Give the table an entry-wise "
            "optimizer, such as Adam, with lazy(optax.partition(...)), or use dense gradients."
        ) from None
    layout = [place for place, _ in first.state]
    return Plan(layout, first.linear and all(place is None for place in layout))


class _Trace:
    def __init__(
        self,
        inner: optax.GradientTransformationExtraArgs,
        grads: Tree,
        params: Tree,
        extra: dict[str, Leaf],
        lengths: dict[int, int],
    ) -> None:
        self._lengths, self.linear = lengths, True
        self.constants: list[str] = []
        grads, params = _resized(grads, lengths), _resized(params, lengths)
        state = jax.eval_shape(inner.init, grads if params is None else params)
        for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, _WINDOWED)):
            if isinstance(node, _WINDOWED):
                raise _Refusal(f"its {type(node).__name__} needs every row on every step")
        self.state = [_layout(leaf.shape, lengths) for leaf in jax.tree.leaves(state)]
        traced = jax.make_jaxpr(lambda *args: inner.update(*args, **extra))(grads, state, params)
        count = len(jax.tree.leaves(grads))
        kinds = [
            _Untouched.SAME
            if not self._has_rows(v)
            else _Untouched.ZERO
            if i < count
            else _Untouched.OWN
            for i, v in enumerate(traced.jaxpr.invars)
        ]
        self._follow(traced.jaxpr, kinds)

    def _has_rows(self, variable: Var | Literal, times: int = 1) -> bool:
        size = math.prod(getattr(variable.aval, "shape", ()))
        return size > 0 and any(size % length**times == 0 for length in self._lengths.values())

    def _follow(self, jaxpr: Jaxpr, inputs: Sequence[_Untouched]) -> list[_Untouched]:
        kinds = dict(zip(jaxpr.invars, inputs, strict=True))

        def kind(variable: Var | Literal) -> _Untouched:
            if not isinstance(variable, Literal):
                return kinds.get(variable, _Untouched.SAME)
            self.constants.append(repr(np.asarray(variable.val).tolist()))
            return _Untouched.SAME if np.any(variable.val) else _Untouched.ZERO

        for eqn in jaxpr.eqns:
            kinds.update(
                zip(eqn.outvars, self._outputs(eqn, [*map(kind, eqn.invars)]), strict=True)
            )
        return [*map(kind, jaxpr.outvars)]

    def _outputs(self, eqn: JaxprEqn, kinds: list[_Untouched]) -> list[_Untouched]:
        name, takes_rows = eqn.primitive.name, any(map(self._has_rows, eqn.invars))
        mixes = name.startswith(_MIXING)
        if takes_rows and (mixes or any(self._has_rows(out, 2) for out in eqn.outvars)):
            raise _Refusal(f"it mixes the rows, in {name}")
        if (bodies := list(jaxprs_in_params(eqn.params))) and not mixes:
            results = [
                self._follow(body, kinds[len(kinds) - len(body.invars) :]) for body in bodies
            ]
            return [max(branches) for branches in zip(*results, strict=True)]

        kind, gives_rows = _entrywise(name, kinds), any(map(self._has_rows, eqn.outvars))
        if takes_rows:
            scales = name in ("mul", "div", "neg") and sum(map(self._has_rows, eqn.invars)) == 1
            self.linear &= scales and kind == _Untouched.ZERO and _Untouched.OWN not in kinds
        if takes_rows and not gives_rows:
            adds_nothing = name in ("reduce_sum", "dot_general") and kind == _Untouched.ZERO
            if not (adds_nothing or (name in _IDEMPOTENT and kind != _Untouched.OWN)):
                raise _Refusal(f"it takes a {name} over all rows, those without a gradient too")
            kind = _Untouched.SAME
        elif gives_rows and not takes_rows and name != "broadcast_in_dim":
            kind = _Untouched.OWN  # noise, or an iota
        return [kind] * len(eqn.outvars)


def _entrywise(name: str, kinds: list[_Untouched]) -> _Untouched:
    zero = [kind == _Untouched.ZERO for kind in kinds]
    clips = name in ("max", "min", "clamp") and _Untouched.OWN not in kinds
    if (
        (any(zero) and (clips or name in ("mul", "dot_general")))
        or (name in ("div", "pow") and zero[0])
        or (name == "select_n" and all(zero[1:]))
        or (name in _KEEP_ZERO and all(zero))
    ):
        return _Untouched.ZERO
    return max([_Untouched.SAME, *kinds])
