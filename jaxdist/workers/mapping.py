"""Compiling a step that is written for one worker to run on all."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxdist.base import collectives, meshes, shards, trees
from jaxdist.base.trees import Json, Leaf, Path, Tree
from jaxdist.workers.layout import LOCAL_AXIS, Layout

# For each leaf, how one worker's value is sharded; None where that is not known.
Specs: TypeAlias = tuple[P | None, ...]

# On CPU, jaxlib 0.10 drops optimization barriers before it fuses.
_KEEP_FENCES: Json = {"xla_disable_hlo_passes": "cse_barrier_expander"}
if jax.__version_info__ < (0, 12):
    # It would then make one kernel of a tiny loop, and abort on a barrier there, as remat's.
    _KEEP_FENCES["xla_disable_hlo_passes"] += ",small-while-loop-hoisting"


def map_step(layout: Layout, step: Callable[..., Tree], donate: bool) -> Callable[..., Tree]:
    def program(specs: Specs, /, *args: Tree, **kwargs: Tree) -> Tree:
        layout.check_stacked((*args, kwargs))
        return _on_all_workers(layout, step, specs, (args, kwargs))

    program.__name__ = getattr(step, "__name__", "step")
    jit = functools.partial(jax.jit, program, static_argnums=0, donate_argnums=(1,) * donate)
    on_cpu = layout.mesh.devices.flat[0].platform == "cpu"
    outermost = functools.partial(jit, compiler_options=_KEEP_FENCES if on_cpu else None)
    own = outermost(out_shardings=None if layout.model_axes else layout.stacked(P()))
    in_context, nested = outermost(), jit()

    def call(lower: bool, /, *args: Tree, **kwargs: Tree) -> Tree:
        specs = _specs_of(layout, (args, kwargs)) if layout.model_axes else ()
        context = jax.sharding.get_abstract_mesh()
        if meshes.is_traced((args, kwargs)):
            return nested(specs, *args, **kwargs)  # no set_mesh or options in a jit
        if context.explicit_axes and _is_form_of(jax.sharding.get_mesh(), layout.mesh):
            return (in_context.lower if lower else in_context)(specs, *args, **kwargs)
        with jax.set_mesh(layout.mesh):
            result = (own.lower if lower else own)(specs, *args, **kwargs)
        return result if lower or context.empty else layout.for_caller(result)

    @functools.wraps(step)
    def run(*args: Tree, **kwargs: Tree) -> Tree:
        return call(False, *args, **kwargs)

    run.__dict__["lower"] = functools.partial(call, True)
    # For a loop of jaxdist's own, outside any trace or mesh: no Python between it and jit.
    run.__dict__["lean"] = run if layout.model_axes else functools.partial(own, ())
    return run


def _is_form_of(mesh: jax.sharding.Mesh, other: jax.sharding.Mesh) -> bool:
    return mesh.axis_names == other.axis_names and np.array_equal(mesh.devices, other.devices)


def _specs_of(layout: Layout, given: Tree) -> Specs:
    def spec(leaf: Leaf, path: Path | None = None) -> P | None:
        if not isinstance(leaf, jax.core.Tracer):
            sharding = meshes.named_sharding(leaf)
            return _within(sharding.spec, leaf.ndim, layout.model_axes) if sharding else None
        if jax.typeof(leaf).sharding.mesh.explicit_axes:
            return _within(meshes.typed_spec(leaf), leaf.ndim, layout.model_axes)
        own = {key: s for key, s in layout.seen.items() if key[1] == leaf.shape[1:]}
        return shards.look_up(own, path or (), leaf.shape[1:])

    leaves = jax.tree.leaves(given)
    return tuple(map(spec, leaves, *([trees.paths(given)] if meshes.is_traced(leaves) else [])))


@functools.cache
def _within(stacked: P, ndim: int, model_axes: tuple[str, ...]) -> P | None:
    spec = P(*(*stacked, *[None] * ndim)[1:ndim])
    return spec if set(meshes.axes_in(spec)) <= set(model_axes) else None


def _on_all_workers(layout: Layout, step: Callable[..., Tree], specs: Specs, given: Tree) -> Tree:
    """The map is on Auto axes, since jax 0.10 gathers what passes through one on Explicit axes."""
    context, auto = jax.sharding.get_abstract_mesh(), layout.mesh.abstract_mesh
    leaves = jax.tree.leaves(given)
    named = zip(trees.paths(given), leaves, specs, strict=False)
    hints = {(path, x.shape[1:]): spec for path, x, spec in named if spec is not None}
    typed: list[P] = []

    def on_worker(args: Tree, kwargs: Tree) -> Tree:
        if not layout.explicit:
            return step(*args, **kwargs)
        if layout.per_device > 1:  # Auto first: on Explicit axes jax 0.12 fails a vmap's psum
            with contextlib.suppress(Exception):
                return step(*args, **kwargs)
        return _on_explicit_axes(step, (args, kwargs), specs, layout.explicit, typed)

    def on_device(given: Tree) -> Tree:
        if layout.per_device > 1:
            return jax.vmap(on_worker, axis_name=LOCAL_AXIS)(*given)
        result = on_worker(*_fenced(jax.tree.map(lambda x: x[0], given)))
        return jax.tree.map(lambda x: jnp.expand_dims(x, 0), _fenced(result))

    stacked = P(layout.worker_axes)
    with (
        jax.sharding.use_abstract_mesh(auto),
        collectives.aliased(layout.aliases),
        shards.hinted(hints),
    ):
        given = jax.tree.map(lambda leaf: meshes.typed_as(leaf, P()), given)
        # With check_vma on, stock recurrent layers and collectives under vmap fail to trace.
        result = jax.shard_map(
            on_device,
            mesh=layout.mesh,
            in_specs=stacked,
            out_specs=stacked,
            axis_names=frozenset(layout.worker_axes),
            check_vma=False,
        )(given)
        leaves, structure = jax.tree.flatten(result)
        kept = typed or _specs_as_before(result, given, specs)
        leaves = [
            x if spec is None else jax.lax.with_sharding_constraint(x, layout.stacked(spec))
            for x, spec in zip(leaves, kept, strict=True)
        ]
    if context.explicit_axes:
        full = [layout.stacked(spec or P()).spec for spec in kept]
        leaves = jax.sharding.reshard(
            leaves, [meshes.only(spec, context.explicit_axes) for spec in full]
        )
    return jax.tree.unflatten(structure, leaves)


def _on_explicit_axes(
    step: Callable[..., Tree], given: Tree, specs: Specs, axes: tuple[str, ...], typed: list[P]
) -> Tree:
    """Also puts the results' specs in `typed`. A step that is written for Auto axes gets those."""

    def run(given: Tree) -> Tree:
        result = step(*given[0], **given[1])
        if not auto_axes:
            typed.extend(map(meshes.typed_spec, jax.tree.leaves(result)))
        return result

    auto_axes = set(jax.sharding.get_abstract_mesh().auto_axes) - set(axes)
    types = jax.tree.unflatten(
        jax.tree.structure(given), [meshes.only(s or P(), axes) for s in specs]
    )
    try:
        return jax.sharding.explicit_axes(run, axes=axes, in_sharding=(types,))(given)
    except Exception:
        with contextlib.suppress(Exception):
            return step(*given[0], **given[1])
        raise


def _fenced(tree: Tree) -> Tree:
    """Keeps the worker axis's reshapes out of the step's fusions, where they force copies."""
    return trees.map_floats(jax.lax.optimization_barrier, tree)


def _specs_as_before(result: Tree, given: Tree, specs: Specs) -> list[P | None]:
    """New state keeps the shardings of the argument that it is like, which XLA would not see to."""

    def outline(tree: Tree) -> Tree:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [np.shape(leaf) for leaf in leaves]

    known, rest = [], iter(specs)
    for number, argument in enumerate(given[0] if specs else ()):
        own = [next(rest) for _ in jax.tree.leaves(argument)]
        if number == 0 or any(spec and meshes.axes_in(spec) for spec in own):
            known.append((outline(argument), own))

    def specs_for(node: Tree) -> list[P | None] | None:
        return next((own for like, own in known if like == outline(node)), None)

    nodes = jax.tree.leaves(result, is_leaf=lambda node: specs_for(node) is not None)
    return [
        spec for node in nodes for spec in specs_for(node) or [None] * len(jax.tree.leaves(node))
    ]
