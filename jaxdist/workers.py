"""Placing workers on devices, and mapping a step over them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist import arguments, collectives, processes, trees
from jaxdist.collectives import DEFAULT_AXIS
from jaxdist.model_specs import model_specs
from jaxdist.state import find_states
from jaxdist.trees import Path, Tree

_LOCAL_AXIS = "workers_on_a_device"
# On CPU, jaxlib 0.10 drops optimization barriers before it fuses.
_KEEP_FENCES: dict[str, Any] = {"xla_disable_hlo_passes": "cse_barrier_expander"}


class Workers:
    """A number of workers laid out on devices.

    Every value that belongs to the workers is *stacked*: each leaf has a leading worker axis.

    Args:
        n: The number of workers: a multiple of the device count or, without `mesh`, fewer.
            The default is one a device.
        mesh: A mesh whose other axes shard each worker's model.
        mesh_axis: The axis of `mesh` that workers lie along, or several for nested optimizers.

    Attributes:
        size: The number of workers.
        axis_name: The name to give to your own collectives. It is a pair of names when workers
            outnumber devices. jaxdist's default `axis_name` works in every layout.
        mesh: The mesh in use, with Auto axes.
        local: The numbers of the workers that this process feeds: all, without `jax.distributed`.
        devices: Each worker's device, or the first of those that its model is sharded over.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxdist
        >>> workers = jaxdist.Workers(1)
        >>> total = workers.map(lambda x: jax.lax.psum(x.sum(), workers.axis_name), donate=False)
        >>> float(workers.consensus(total(workers.shard(jnp.arange(8.0)))))
        28.0
    """

    def __init__(
        self,
        n: int | None = None,
        *,
        mesh: Mesh | None = None,
        mesh_axis: str | tuple[str, ...] = DEFAULT_AXIS,
    ) -> None:
        n = None if n is None else arguments.whole_number("the number of workers", n)
        given = collectives.axis_names(mesh_axis)
        if mesh is None and len(given) == 1:
            mesh = Mesh(_first_devices(n), given)
        if mesh is None or not given or not set(given) <= set(mesh.axis_names):
            raise ValueError(
                f"mesh_axis={mesh_axis!r} must name axes of the mesh, which has "
                f"{mesh.axis_names if mesh else 'not been given'}."
            )
        slots = math.prod(mesh.shape[axis] for axis in given)
        self.size = n or slots
        if self.size % slots or (self.size > slots and len(given) > 1):
            choices = f"{slots}" if len(given) > 1 else f"a multiple of {slots}"
            raise ValueError(
                f"{self.size} workers cannot be spread evenly over {slots} devices along "
                f"{mesh_axis!r}. Pass {choices}, or a mesh of fewer devices."
            )

        self._per_device = self.size // slots
        self._mesh_axes = real = given
        if self._per_device > 1:
            # Under its own name, the mesh axis would let user code reduce over a part unawares.
            self._mesh_axes = (f"{given[0]}_across_devices",)
            real = (*self._mesh_axes, _LOCAL_AXIS)
        renamed = dict(zip(given, self._mesh_axes, strict=True))
        names = tuple(str(renamed.get(name, name)) for name in mesh.axis_names)
        self.mesh = Mesh(mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))
        self.axis_name = real[0] if len(real) == 1 else real
        self._aliases = {given[0]: real} if len(given) == 1 else {}
        if DEFAULT_AXIS not in given:
            self._aliases[DEFAULT_AXIS] = real
        self._model_axes = tuple(name for name in names if name not in self._mesh_axes)

        axes = [mesh.axis_names.index(axis) for axis in given]
        homes = np.moveaxis(mesh.devices, axes, range(len(axes))).reshape(slots, -1)
        homes = homes.repeat(self._per_device, axis=0)
        self.devices = list(homes[:, 0])
        self.local = [i for i, home in enumerate(homes) if set(home) & set(mesh.local_devices)]

    def __repr__(self) -> str:
        return f"Workers({self.size}, mesh={dict(self.mesh.shape)})"

    def replicate(self, tree: Tree, *, specs: Tree | None = None) -> Tree:
        """Returns a stacked copy of `tree`, one for each worker, from process 0's values.

        Each worker gets its own typed PRNG keys (`jax.random.key`), except in optimizer state that
        workers must agree on. Raw uint32 keys cannot be told from data and are copied.

        Args:
            tree: Parameters, optimizer state, a `TrainState`: any tree of arrays and numbers.
            specs: How to shard the model over the mesh's other axes: `PartitionSpec`s without the
                worker axis, for `tree` or for just its parameters, in which case optimizer state
                is sharded like them. By default, arrays keep the sharding they have.
        """
        _check_arrays("replicate", tree)
        states = find_states(tree)
        if any(state.stacked for state in states):
            raise ValueError("This state is already stacked over workers. Replicate it only once.")
        layout = model_specs(tree, specs, self._model_axes)

        def stack(path: Path, leaf: jax.Array) -> jax.Array:
            if trees.is_key(leaf) and not any(state.holds(path, "shared") for state in states):
                return jax.vmap(functools.partial(trees.fold_in, leaf))(jnp.arange(self.size))
            return jnp.broadcast_to(leaf, (self.size, *leaf.shape))

        def stack_all(tree: Tree) -> Tree:
            return trees.map_with_path(stack, trees.keep_dtypes(tree, tree))

        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), layout)
        if self.mesh.is_multi_process:
            tree = jax.tree.map(processes.put_everywhere, processes.from_first(tree), shardings)
        with jax.set_mesh(self.mesh):
            tree = jax.device_put(tree, shardings)
            return jax.jit(stack_all, out_shardings=jax.tree.map(self._stacked, layout))(tree)

    def shard(self, batch: Tree) -> Tree:
        """Splits each array's first axis between the workers: [p * b, ...] becomes [p, b, ...].

        Under `jax.distributed`, each process passes the examples of its own `local` workers.
        """
        _check_arrays("shard", batch)
        count = len(self.local)

        def split(path: Path, leaf: Any) -> Any:
            shape = np.shape(leaf)
            if not shape or shape[0] % count:
                raise ValueError(
                    f"Batch leaf {trees.spell(path)} has shape {shape}, which does not divide "
                    f"between {count} workers. Make its first axis a multiple of {count}, "
                    "by dropping or padding the last batch; use replicate for a shared value."
                )
            return leaf.reshape(count, shape[0] // count, *shape[1:])

        return self.place(trees.map_with_path(split, batch))

    def place(self, stacked: Tree) -> Tree:
        """Puts arrays that already have an axis of the `local` workers on their devices."""
        if self.mesh.is_multi_process:
            return jax.make_array_from_process_local_data(
                self._stacked(P()), jax.device_get(stacked)
            )
        return jax.device_put(stacked, self._stacked(P()))

    def map(self, step: Callable[..., Tree], *, donate: bool = True) -> Callable[..., Tree]:
        """Returns `step`, written for one worker, compiled to run on all of them.

        Args:
            step: A function of arrays. Every argument and result of the mapped function is stacked.
            donate: Whether the first argument's buffers are reused for the results, which
                invalidates it. Pass False for a function that does not return new state.

        Returns:
            The jitted function. Its `lower` method gives the program, as `jax.jit`'s does.
        """

        def on_device(args: Tree, kwargs: Tree) -> Tree:
            with collectives.aliased(self._aliases):
                if self._per_device > 1:
                    return jax.vmap(step, axis_name=_LOCAL_AXIS)(*args, **kwargs)
                args, kwargs = _fenced(jax.tree.map(lambda x: x[0], (args, kwargs)))
                return jax.tree.map(lambda x: jnp.expand_dims(x, 0), _fenced(step(*args, **kwargs)))

        spec = P(self._mesh_axes)
        # With check_vma on, stock recurrent layers and collectives under vmap fail to trace.
        mapped = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=spec,
            out_specs=spec,
            axis_names=frozenset(self._mesh_axes),
            check_vma=False,
        )

        def program(shardings: Any, /, *args: Tree, **kwargs: Tree) -> Tree:
            self._check_stacked((*args, kwargs))
            result = mapped(args, kwargs)
            return _sharded_as_before(result, args[0], shardings) if shardings else result

        program.__name__ = getattr(step, "__name__", "step")
        jit = functools.partial(
            jax.jit,
            program,
            static_argnums=0,
            donate_argnums=(1,) if donate else (),
            out_shardings=None if self._model_axes else self._stacked(P()),
        )
        on_cpu = self.mesh.devices.flat[0].platform == "cpu"
        jitted, nested = jit(compiler_options=_KEEP_FENCES if on_cpu else None), jit()

        def in_mesh(fn: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(step)
            def call(*args: Tree, **kwargs: Tree) -> Any:
                shardings = self._model_shardings(args[0]) if self._model_axes and args else None
                if _is_traced(args):
                    return nested(shardings, *args, **kwargs)  # no set_mesh or options in a jit
                with jax.set_mesh(self.mesh):
                    return fn(shardings, *args, **kwargs)

            return call

        run = in_mesh(jitted)
        run.__dict__["lower"] = in_mesh(jitted.lower)
        return run

    def consensus(self, tree: Tree) -> Tree:
        """Drops the worker axis: the mean of floats, and worker 0's value of anything else."""
        self._check_stacked(tree)
        with jax.set_mesh(self.mesh):
            return processes.local_copy(_consensus(tree))

    def _stacked(self, spec: P) -> NamedSharding:
        return NamedSharding(self.mesh, P(self._mesh_axes, *spec))

    def _model_shardings(self, tree: Tree) -> tuple[NamedSharding | None, ...]:
        shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree))
        return tuple(
            s if isinstance(s, NamedSharding) and s.mesh == self.mesh else None for s in shardings
        )

    def _check_stacked(self, tree: Tree) -> None:
        for path, leaf in trees.by_path(tree).items():
            if np.shape(leaf)[:1] != (self.size,):
                raise ValueError(
                    f"Leaf {trees.spell(path)} has shape {np.shape(leaf)}, with no leading axis of "
                    f"{self.size} workers. Pass state through workers.replicate, and batches "
                    "through workers.shard."
                )


def spread(count: int | None) -> Workers:
    """`count` workers on as many devices as share them evenly."""
    if count is None:
        return Workers()
    count, hosts = arguments.whole_number("workers", count), jax.process_count()
    even = [n for n in range(hosts, jax.device_count() + 1, hosts) if count % n == 0]
    return Workers(count, mesh=Mesh(_first_devices(max(even, default=count)), (DEFAULT_AXIS,)))


def _first_devices(count: int | None) -> np.ndarray:
    """Up to `count` devices, the same number from each process."""
    hosts = jax.process_count()
    if count is not None and count % hosts:
        raise ValueError(
            f"{count} workers do not divide between {hosts} processes. Pass a multiple."
        )
    each = count and count // hosts
    return np.array(
        [
            d
            for host in range(hosts)
            for d in [d for d in jax.devices() if d.process_index == host][:each]
        ]
    )


def _fenced(tree: Tree) -> Tree:
    """Keeps the worker axis's reshapes out of the step's fusions, where they force copies."""
    return trees.map_floats(jax.lax.optimization_barrier, tree)


def _is_traced(args: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))


@jax.jit
def _consensus(tree: Tree) -> Tree:
    return jax.tree.map(trees.consensus, tree)


def _check_arrays(action: str, tree: Tree) -> None:
    for path, leaf in trees.by_path(tree).items():
        if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)):
            raise TypeError(
                f"Cannot {action} leaf {trees.spell(path)}, a {type(leaf).__name__}. Pass only "
                "arrays and numbers; split a model first, with eqx.partition or nnx.split."
            )


def _sharded_as_before(result: Tree, state: Tree, shardings: tuple[Any, ...]) -> Tree:
    """Pins the new state in `result` to the old one's shardings, which XLA would not keep."""
    leaves = jax.tree.leaves(state)
    structure: Any = jax.tree.structure(state)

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
