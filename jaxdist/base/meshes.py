"""Moving arrays between a mesh's Explicit and Auto forms.

jaxdist computes on Auto axes, where the compiler follows shardings, and hands results back in the
form that the caller works in.
"""

import contextlib
import math
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import trees
from jaxdist.base.trees import Leaf, Tree


def axes_in(spec: P) -> tuple[str, ...]:
    return tuple(jax.tree.leaves(tuple(spec)))


def only(spec: P, axes: tuple[str, ...]) -> P:
    return P(*(tuple(a for a in jax.tree.leaves(entry) if a in axes) or None for entry in spec))


def fitted(spec: P, shape: tuple[int, ...], mesh: Mesh | AbstractMesh) -> P:
    """`spec` with an entry for each axis of `shape`, and none that does not divide its axis."""
    entries = (*spec, *[None] * len(shape))

    def divides(entry: Tree, length: int) -> bool:
        return length % math.prod(mesh.shape[axis] for axis in jax.tree.leaves(entry)) == 0

    return P(*(e if divides(e, n) else None for e, n in zip(entries, shape, strict=False)))


def typed_spec(leaf: Leaf) -> P:
    """How a traced array is sharded over Explicit axes."""
    return jax.typeof(leaf).sharding.spec


def is_left_to_compiler(tree: Tree) -> bool:
    """Whether `tree` is traced on a mesh with axes that no `shard_map` has taken in hand."""
    mesh = traced_mesh(tree)
    return any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items())


def traced_mesh(tree: Tree) -> AbstractMesh:
    """The mesh of the context, or else the one that the arrays' types name. It may be empty."""
    typed = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    context = jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in typed if not mesh.empty), context) if context.empty else context


def typed_as(leaf: Leaf, spec: P) -> Leaf:
    """`leaf`, sharded by `spec` on the context's Explicit axes, and typed for that context."""
    mesh, own = traced_mesh(leaf), jax.typeof(leaf).sharding.mesh
    if not (mesh.explicit_axes or own.explicit_axes):
        return leaf
    return jax.sharding.reshard(leaf, NamedSharding(mesh, only(spec, mesh.explicit_axes)))


def on_auto_axes(fn: Callable[..., Tree], *args: Tree, out_specs: Tree) -> Tree:
    """`fn(*args)`, for arithmetic whose shardings JAX would want spelled out on Explicit axes."""
    if not (mesh := traced_mesh(args)).explicit_axes:
        return fn(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=out_specs)(*args)


def is_traced(tree: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def context_mesh() -> Mesh | None:
    """The mesh of `jax.set_mesh`, which may be empty; None inside a jit, where JAX withholds it."""
    try:
        return jax.sharding.get_mesh()
    except ValueError:
        return None


def no_context() -> contextlib.AbstractContextManager[object]:
    """`set_mesh(None)`, but only where there is a mesh: jit would take it for a new context."""
    empty = jax.sharding.get_abstract_mesh().empty
    return contextlib.nullcontext() if empty else jax.set_mesh(None)


def as_auto(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def named_sharding(leaf: Leaf) -> NamedSharding | None:
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def rehomed(tree: Tree, mesh: Mesh) -> Tree:
    """`tree` on `mesh`, for use under its `set_mesh`. Over the same devices, nothing moves."""

    def target(leaf: Leaf) -> NamedSharding:
        if not (now := named_sharding(leaf)) or not np.array_equal(now.mesh.devices, mesh.devices):
            return NamedSharding(mesh, P())
        names = dict(zip(now.mesh.axis_names, mesh.axis_names, strict=True))
        return NamedSharding(mesh, P(*jax.tree.map(names.get, tuple(now.spec))))

    def move(leaf: Leaf) -> Leaf:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(sharding=target(leaf))
        return jax.device_put(leaf, target(leaf)) if isinstance(leaf, jax.Array) else leaf

    return tree if mesh.empty else jax.tree.map(move, tree)


def off_mesh(tree: Tree) -> Tree:
    """`tree` on the host, or if it holds keys, on no device in particular."""

    def move(leaf: Leaf) -> Leaf:
        if not trees.is_key(leaf):
            return jax.device_get(leaf)
        data = jax.device_get(jax.random.key_data(leaf))
        return jax.random.wrap_key_data(data, dtype=leaf.dtype)

    with no_context():
        return jax.tree.map(move, tree)


def apart_from_context(fn: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """`fn(tree)` on Auto axes and outside any `set_mesh`, with a result that the caller can use."""
    home = jax.sharding.get_mesh()
    for sharding in filter(None, map(named_sharding, jax.tree.leaves(tree))):
        if isinstance(sharding.mesh, Mesh) and sharding.mesh.explicit_axes:
            home = sharding.mesh if home.empty else home
            tree = rehomed(tree, as_auto(sharding.mesh))
            break
    with no_context():
        result = fn(tree)
    return rehomed(result, home)
