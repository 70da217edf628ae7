"""Compiling a step that is written for one worker to run on all."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import collectives, trees
from jaxdist.base.trees import Json, Tree
from jaxdist.workers.layout import LOCAL_AXIS, Layout

# On CPU, jaxlib 0.10 drops optimization barriers before it fuses.
_KEEP_FENCES: Json = {"xla_disable_hlo_passes": "cse_barrier_expander"}


def map_step(layout: Layout, step: Callable[..., Tree], donate: bool) -> Callable[..., Tree]:
    def on_device(args: Tree, kwargs: Tree) -> Tree:
        with collectives.aliased(layout.aliases):
            if layout.per_device > 1:
                return jax.vmap(step, axis_name=LOCAL_AXIS)(*args, **kwargs)
            args, kwargs = _fenced(jax.tree.map(lambda x: x[0], (args, kwargs)))
            return jax.tree.map(lambda x: jnp.expand_dims(x, 0), _fenced(step(*args, **kwargs)))

    spec = P(layout.worker_axes)
    # With check_vma on, stock recurrent layers and collectives under vmap fail to trace.
    mapped = jax.shard_map(
        on_device,
        mesh=layout.mesh,
        in_specs=spec,
        out_specs=spec,
        axis_names=frozenset(layout.worker_axes),
        check_vma=False,
    )

    def program(shardings: Tree, /, *args: Tree, **kwargs: Tree) -> Tree:
        layout.check_stacked((*args, kwargs))
        result = mapped(args, kwargs)
        return _sharded_as_before(result, args[0], shardings) if shardings else result

    program.__name__ = getattr(step, "__name__", "step")
    jit = functools.partial(
        jax.jit,
        program,
        static_argnums=0,
        donate_argnums=(1,) if donate else (),
        out_shardings=None if layout.model_axes else layout.stacked(P()),
    )
    on_cpu = layout.mesh.devices.flat[0].platform == "cpu"
    jitted, nested = jit(compiler_options=_KEEP_FENCES if on_cpu else None), jit()

    def in_mesh(fn: Callable[..., Tree]) -> Callable[..., Tree]:
        @functools.wraps(step)
        def call(*args: Tree, **kwargs: Tree) -> Tree:
            shardings = _model_shardings(layout, args[0]) if layout.model_axes and args else None
            if _is_traced(args):
                return nested(shardings, *args, **kwargs)  # no set_mesh or options in a jit
            with jax.set_mesh(layout.mesh):
                return fn(shardings, *args, **kwargs)

        return call

    run = in_mesh(jitted)
    run.__dict__["lower"] = in_mesh(jitted.lower)
    return run


def _model_shardings(layout: Layout, tree: Tree) -> tuple[NamedSharding | None, ...]:
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree))
    return tuple(
        s if isinstance(s, NamedSharding) and s.mesh == layout.mesh else None for s in shardings
    )


def _fenced(tree: Tree) -> Tree:
    """Keeps the worker axis's reshapes out of the step's fusions, where they force copies."""
    return trees.map_floats(jax.lax.optimization_barrier, tree)


def _is_traced(args: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))


def _sharded_as_before(result: Tree, state: Tree, shardings: tuple[Tree, ...]) -> Tree:
    """Pins the new state in `result` to the old one's shardings, which XLA would not keep."""
    leaves = jax.tree.leaves(state)
    structure: Tree = jax.tree.structure(state)

    def is_state(node: Tree) -> bool:
        new_leaves, new_structure = jax.tree.flatten(node)
        shapes = [np.shape(leaf) for leaf in new_leaves]
        return structure == new_structure and shapes == [np.shape(leaf) for leaf in leaves]

    def pin(node: Tree) -> Tree:
        if not is_state(node):
            return node
        pairs = zip(jax.tree.leaves(node), shardings, strict=True)
        return structure.unflatten(
            jax.lax.with_sharding_constraint(x, s) if s else x for x, s in pairs
        )

    return jax.tree.map(pin, result, is_leaf=is_state)
