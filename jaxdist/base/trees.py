"""Small operations on pytrees."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, KeyPath
from jax.typing import ArrayLike

Tree: TypeAlias = Any  # a pytree, which Python has no type for
Leaf: TypeAlias = Any  # an array, a number, or something with an array's shape and dtype
Json: TypeAlias = Any  # what the json module can hold
Count: TypeAlias = int | jax.Array  # a Python int on the host, and a scalar while tracing
Flag: TypeAlias = bool | jax.Array
Path: TypeAlias = tuple[str, ...]


def dtype_of(leaf: Leaf) -> np.dtype:
    return leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)


def is_key(leaf: Leaf) -> bool:
    return jnp.issubdtype(dtype_of(leaf), jax.dtypes.prng_key)


def is_float(leaf: Leaf) -> bool:
    return jnp.issubdtype(dtype_of(leaf), jnp.inexact)


def map_floats(fn: Callable[..., Leaf], tree: Tree, *rest: Tree) -> Tree:
    """Maps over floating-point leaves, and leaves counters, keys and indices alone."""
    return jax.tree.map(lambda x, *others: fn(x, *others) if is_float(x) else x, tree, *rest)


def map_keys(fn: Callable[[jax.Array], jax.Array], tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: fn(leaf) if is_key(leaf) else leaf, tree)


def own_keys(tree: Tree, worker: Count) -> Tree:
    """`tree` with PRNG keys that differ from those of other workers."""
    return map_keys(lambda key: fold_in(key, worker), tree)


def widen(tree: Tree) -> Tree:
    """Raises floats to float32 at least, so that sums neither overflow nor stall."""
    return map_floats(lambda x: jnp.asarray(x, jnp.promote_types(jnp.result_type(x), "f4")), tree)


def wide_zeros(tree: Tree) -> Tree:
    return widen(jax.tree.map(jnp.zeros_like, tree))


def scale(tree: Tree, factor: ArrayLike) -> Tree:
    return map_floats(lambda x: (x * factor).astype(dtype_of(x)), tree)


def divide(tree: Tree, divisor: ArrayLike) -> Tree:
    return map_floats(lambda x: (x / divisor).astype(dtype_of(x)), tree)


def subtract(left: Tree, right: Tree) -> Tree:
    return jax.tree.map(jnp.subtract, left, right)


def keep_dtypes(new: Tree, old: Tree) -> Tree:
    """Casts the leaves of `new` to the dtypes they had in `old`, also if they have become rows."""

    def cast(was: Leaf, now: Tree) -> Tree:
        return jax.tree.map(lambda x: x if is_key(x) else jnp.asarray(x, jnp.result_type(was)), now)

    return jax.tree.map(cast, old, new)


def all_finite(tree: Tree) -> jax.Array:
    checks = [jnp.isfinite(x).all() for x in jax.tree.leaves(tree) if is_float(x)]
    return jnp.all(jnp.array(checks))


def checksum(tree: Tree) -> jax.Array:
    """Of the floats' bits in float32. It is the same however they are sharded."""
    total = jnp.uint32(0)
    for leaf in jax.tree.leaves(tree):
        for part in (jnp.real(leaf), jnp.imag(leaf))[: 1 + jnp.iscomplexobj(leaf)]:
            bits = jnp.asarray(part, jnp.float32).view(jnp.uint32)
            # Mixed, or sums of the zeros in the low bits and of opposite signs would collide.
            mixed = (bits ^ (bits >> 15)) * np.uint32(2654435761)
            total = 3 * total + (mixed ^ (mixed >> 13)).sum(dtype=jnp.uint32)
    return total


def rounded_like(tree: Tree, like: Tree) -> Tree:
    """`tree` with no more digits than `like` can hold. XLA would skip a cast there and back."""

    def rounded(leaf: Leaf, twin: Leaf) -> Leaf:
        if dtype_of(twin).itemsize >= 4:
            return leaf
        digits = jnp.finfo(dtype_of(twin))
        near = jax.lax.reduce_precision(leaf, jnp.finfo(dtype_of(leaf)).nexp, digits.nmant)
        if digits.nexp == 8:
            return near
        unit = float(digits.smallest_subnormal)
        return jnp.where(abs(leaf) < float(digits.tiny), jnp.round(leaf / unit) * unit, near)

    return jax.tree.map(rounded, tree, like)


def is_placeholder(params: Tree) -> bool:
    """What `optax.tree.map_params` hands to `init`, to see which state is like the parameters."""
    return type(params).__name__ == "_ParamsPlaceholder"


def nbytes(tree: Tree) -> int:
    return sum(math.prod(np.shape(x)) * dtype_of(x).itemsize for x in jax.tree.leaves(tree))


@functools.cache
def _is_flax_box(kind: type) -> bool:
    bases = {base.__name__ for base in kind.__mro__ if base.__module__.startswith("flax.")}
    return bool(bases & {"Variable", "AxisMetadata"})


def _plain(path: KeyPath, boxed: bool) -> Path:
    if boxed and path[-1:] == (GetAttrKey("value"),):
        path = path[:-1]
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def paths(tree: Tree, is_leaf: Callable[[object], bool] | None = None) -> list[Path]:
    """Spelled alike for modules, named tuples and dicts, and without Flax's boxes around arrays."""

    def stops(node: Tree) -> bool:
        return _is_flax_box(node.__class__) or bool(is_leaf and is_leaf(node))

    return [
        _plain((*path, *inside), boxed=bool(inside))
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=stops)
        for inside, _ in jax.tree.leaves_with_path(node, is_leaf=is_leaf)
    ]


def paths_without_value(tree: Tree) -> list[Path]:
    """As format 1 spelled them, taking every field called `value` for a box."""
    return [_plain(path, boxed=True) for path, _ in jax.tree.leaves_with_path(tree)]


def by_path(tree: Tree, is_leaf: Callable[[object], bool] | None = None) -> dict[Path, Leaf]:
    return dict(zip(paths(tree, is_leaf), jax.tree.leaves(tree, is_leaf), strict=True))


def map_with_path(fn: Callable[..., Tree], tree: Tree, *rest: Tree) -> Tree:
    names = iter(paths(tree))
    return jax.tree.map(lambda *leaves: fn(next(names), *leaves), tree, *rest)


def spell(path: Path) -> str:
    return "/".join(path) or "(root)"


def consensus(leaf: Leaf, stacked: int = 1) -> jax.Array:
    """Drops `stacked` leading axes: the mean of floats, the first worker's value otherwise."""
    first = jnp.asarray(leaf)[(0,) * stacked]
    if not is_float(leaf):
        return first
    # A mean of differences is exact when the workers agree.
    origin = jnp.where(jnp.isfinite(first), widen(first), 0)
    gaps = widen(leaf) - origin[(None,) * stacked]
    return (origin + gaps.mean(tuple(range(stacked)))).astype(first.dtype)


def row(stacked: Tree, worker: int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[worker], stacked)


@jax.jit(static_argnums=1)
def merge_workers(tree: Tree, stacked: int = 1) -> Tree:
    return jax.tree.map(lambda leaf: consensus(leaf, stacked), tree)


def check_parameters(params: Tree) -> None:
    for path, leaf in by_path(params).items():
        if not (isinstance(leaf, float) or (hasattr(leaf, "dtype") and is_float(leaf))):
            kind = getattr(leaf, "dtype", type(leaf).__name__)
            raise TypeError(
                f"Parameter {spell(path)} is of type {kind}, which cannot be trained. Pass only "
                "floating-point arrays; with Equinox, eqx.filter(model, eqx.is_inexact_array). "
                "In fit, counters, keys and batch statistics go in model_state."
            )


def check_floats(name: str, tree: Tree) -> None:
    """Integers would pass for counters, and be summed where they should be averaged."""
    for i, leaf in enumerate(jax.tree.leaves(tree)):
        if not (is_float(leaf) or is_key(leaf)):
            raise TypeError(
                f"Leaf {spell(paths(tree)[i])} of {name} is {dtype_of(leaf)}. Cast it to the "
                "parameter's floating-point type."
            )


def check_same_shapes(name: str, tree: Tree, like_name: str, like: Tree) -> None:
    """Raises unless `tree` has the leaves of `like`, shape for shape."""

    def shapes(value: Tree) -> dict[Path, tuple[int, ...]]:
        leaves = by_path(value, is_leaf=lambda x: hasattr(type(x), "__radd__"))
        return {path: tuple(np.shape(leaf)) for path, leaf in leaves.items()}

    got, wanted = shapes(tree), shapes(like)
    for path in (*wanted, *got):
        if got.get(path) != wanted.get(path):
            raise ValueError(
                f"Leaf {spell(path)} is {got.get(path, 'missing')} in {name} but "
                f"{wanted.get(path, 'missing')} in {like_name}. Pass trees with the same leaves "
                "and shapes."
            )


def fold_in(keys: jax.Array, data: Count) -> jax.Array:
    """`jax.random.fold_in` for an array of keys of any shape."""
    return jax.vmap(jax.random.fold_in, (0, None))(keys.reshape(-1), data).reshape(keys.shape)
