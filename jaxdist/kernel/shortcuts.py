"""Operations on rows that are written in JAX, and that the kernel takes over where it can.

Each is a primitive, so that the choice waits until the program is lowered and its devices are
known. Derivatives, `vmap`, accelerators, sharded arrays and `jax.export` all get the JAX form.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxdist.base import meshes, varying
from jaxdist.base.trees import Leaf, Tree
from jaxdist.kernel import library

# Entries in the rows of one call. Below this XLA fuses them away, and above it uses every core.
_WORTH_A_CALL = range(2**12, 2**21)

_shortcut = Primitive("jaxdist_rows")
_shortcut.multiple_results = True


def on_rows(action: str, table: jax.Array, indices: jax.Array, *rows: jax.Array) -> jax.Array:
    """`table.at[indices]`, with "get", "add" or "set". Reads are clipped, and writes dropped."""
    shape = (*np.shape(indices), *table.shape[1:])
    fits = np.ndim(indices) == 1 and all((x.shape, x.dtype) == (shape, table.dtype) for x in rows)
    pays = all(isinstance(n, int) for n in shape) and math.prod(shape) in _WORTH_A_CALL
    if not (fits and pays and _suits(indices, table, *rows)):
        return _at(table, indices, *rows, action=action)[0]
    operands = table, indices, *rows
    return _shortcut.bind(*operands, call=action, portable=_AT[action], attributes=())[0]


def merge(
    portable: Callable[..., list[jax.Array]], indices: jax.Array, rows: jax.Array, *, padding: int
) -> Sequence[jax.Array]:
    """`portable(indices, rows, padding=padding)`, which sums the rows of equal indices."""
    if not _suits(indices, rows):
        return portable(indices, rows, padding=padding)
    attributes = (("padding", padding),)
    return _shortcut.bind(indices, rows, call="merge", portable=portable, attributes=attributes)


def _at(table: jax.Array, indices: jax.Array, *rows: jax.Array, action: str) -> list[jax.Array]:
    mode = "drop" if rows else "clip"
    return [getattr(table.at[indices], action)(*rows, mode=mode, wrap_negative_indices=False)]


_AT = {action: functools.partial(_at, action=action) for action in ("get", "add", "set")}


def _suits(indices: jax.Array, *arrays: jax.Array) -> bool:
    operands = (indices, *arrays)
    return (
        indices.dtype == np.int32
        and arrays[0].dtype in (np.float32, np.float64)
        and not (meshes.is_left_to_compiler(operands) or meshes.traced_mesh(operands).explicit_axes)
        and len(set(map(varying.axes_of, operands))) == 1
    )


def _in_jax(*operands: Leaf, call: str, portable: Callable[..., Tree], attributes: Tree) -> Tree:
    return portable(*operands, **dict(attributes))


def _results(*operands: Any, call: str, **_: Any) -> list[Any]:
    if call == "merge":
        return list(operands)
    table, indices, *rows = operands
    return [table if rows else table.update(shape=(*indices.shape, *table.shape[1:]))]


def _derivative(primals: Sequence[Leaf], tangents: Sequence[Leaf], **params: Any) -> Tree:
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(functools.partial(_in_jax, **params), tuple(primals), tangents)


def _mapped(operands: Sequence[Leaf], axes: Sequence[int | None], **params: Any) -> Tree:
    results = jax.vmap(functools.partial(_in_jax, **params), tuple(axes))(*operands)
    return results, [0] * len(results)


_lower_in_jax = mlir.lower_fun(_in_jax)


def _lower_on_cpu(context: Any, *operands: Any, **params: Any) -> Any:
    module, axes = context.module_context, context.module_context.axis_context
    # A custom call cannot be partitioned: XLA would gather the whole table for it.
    if isinstance(axes, mlir.SPMDAxisContext):
        whole = all(n == 1 or axis in axes.manual_axes for axis, n in axes.mesh.shape.items())
    else:
        whole = getattr(axes, "num_devices", None) == 1
    if not whole or module.lowering_parameters.for_export or library.obstacle():
        return _lower_in_jax(context, *operands, **params)
    in_place = {0: 0} if params["call"] in ("add", "set") else None
    rule = jax.ffi.ffi_lowering(f"jaxdist_{params['call']}", operand_output_aliases=in_place)
    return rule(context, *operands, **{name: np.int64(x) for name, x in params["attributes"]})


_shortcut.def_impl(_in_jax)
_shortcut.def_abstract_eval(_results)
ad.primitive_jvps[_shortcut] = _derivative
batching.primitive_batchers[_shortcut] = _mapped
mlir.register_lowering(_shortcut, _lower_in_jax)
mlir.register_lowering(_shortcut, _lower_on_cpu, platform="cpu")
