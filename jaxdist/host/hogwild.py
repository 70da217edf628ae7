"""Threads that read and write one copy of the parameters without a lock."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist import arguments, trees
from jaxdist.algorithms import hogwild
from jaxdist.host import intake, kernel
from jaxdist.host.merged_replica import ON_DEVICE, MergedReplica
from jaxdist.host.row_step import Memory, RowStep, rows_of
from jaxdist.host.shared import SharedParams
from jaxdist.rule import Context
from jaxdist.sparse.program import Patterns
from jaxdist.trees import Tree

_MIN_MERGE_PERIOD = 32


class Hogwild:
    """One worker of Hogwild (Niu, Recht, Ré and Wright, 2011). Use it from one thread.

    Workers whose optimizers are of the same kind also share the state that follows the
    parameters' rows, such as Adagrad's sums. Step counts are each worker's own.

    Args:
        shared: The parameters.
        inner: An optax optimizer that `lazy` accepts.
        worker_id: Picks the worker's random draws and, for a replica, its device.
        sparse_ratio: As in `jaxdist.hogwild`, as are the remaining arguments.
        seed: Seeds the draws of `sparse_ratio`.
        path: "native", "replicas" or "auto".
        atomic: Whether the native path's adds are atomic, so that none is lost.
        merge_every: Steps from one merge of a replica to the next.

    Attributes:
        path: The path in use, "native" or "replicas".
    """

    def __init__(
        self,
        shared: SharedParams,
        inner: optax.GradientTransformation,
        *,
        worker_id: int,
        sparse_ratio: float | None = None,
        seed: int = 0,
        path: str = "auto",
        atomic: bool = False,
        merge_every: int | None = None,
    ) -> None:
        self._shared = arguments.instance("shared", shared, SharedParams)
        self._worker = arguments.whole_number("worker_id", worker_id, minimum=0)
        self._rule = hogwild.Hogwild(inner, sparse_ratio, seed, path, atomic, merge_every)
        self._step = step = RowStep(self._rule, shared._like)
        state = shared._companion(step.state_key, lambda: step.init(shared.snapshot())[0])
        self._buffers = [*shared._buffers, *state]
        self.path = _choose_path(path, self._buffers)
        if self.path == "native":
            self._device, self._view = (
                jax.local_devices(backend="cpu")[0],
                kernel.View(self._buffers, atomic),
            )
            self._memory = Memory(self._view.read, kernel.write)
        else:
            self._device, self._memory = intake.device_for(worker_id), ON_DEVICE
            self._replica = MergedReplica(
                self._buffers, len(shared._buffers), shared._lock, self._device
            )
        self._private = intake.to_device(step.init_private(), self._device)
        self._steps = self._draws = 0
        # Each worker compiles its own programs: threads that share one contend inside XLA.
        self._writes = jax.jit(functools.partial(_writes, step, worker_id))
        self._native_step = jax.jit(functools.partial(_one_step, step, self._memory, worker_id))
        self._loop = functools.lru_cache(8)(functools.partial(_loop, step, self._memory, worker_id))

    def sparse_step(self, grads: Tree) -> None:
        """Applies one step to the shared parameters.

        Args:
            grads: A params-shaped tree of `RowSparse`, arrays, or None for a leaf to leave alone.
                If it is misshapen or not finite, this raises `ValueError` and writes nothing.
        """
        leaves = intake.to_device(self._step.leaves_of(grads), self._device)
        if self.path == "native":
            token, private = self._native_step(self._view.start, self._private, leaves, self._steps)
            if np.asarray(token)[1]:
                raise intake.non_finite("The step")
        else:
            values = self._replica.read(self._step.reads(jax.device_get(rows_of(leaves))))
            writes, private = self._writes(values, self._private, leaves, self._steps)
            self._replica.write(writes)
        self._private, self._steps = private, self._steps + 1

    def select_sparse_indices(self, total: int) -> np.ndarray:
        """Draws as many distinct indices below `total` as `sparse_ratio` takes; all without one."""
        total, self._draws = arguments.whole_number("total", total, minimum=0), self._draws + 1
        key = self._rule.key(Context(2**31 - self._draws, self._worker, 1))
        return np.array(self._rule.entries(total, key))

    def run(
        self, loss_fn: Callable[[Tree, Tree], jax.Array], batches: Tree, *, tables: Patterns | None
    ) -> np.ndarray:
        """Takes one step on each batch, in one compiled call that does not hold the GIL.

        Args:
            loss_fn: `loss_fn(params, batch)`, on ordinary parameters. Pass the same function each
                time, or it is compiled again.
            batches: A tree of arrays, each with a leading axis of steps.
            tables: Paths or globs of the leaves that are read and written by rows.

        Returns:
            Each step's loss.

        Raises:
            ValueError: If a step was not finite. It was not written, though others may have been.
        """
        lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(batches)}
        if len(lengths) != 1 or lengths == {()}:
            raise ValueError(
                "batches must be arrays with the same leading axis of steps, but their leading "
                f"shapes are {sorted(lengths)}. Stack the batches."
            )
        return self._run(loss_fn, False, tables, batches, lengths.pop()[0], None)

    def _run(
        self,
        loss_fn: Callable[..., jax.Array],
        takes_step: bool,
        tables: Patterns | None,
        batches: Tree,
        count: int,
        clock: tuple[int, int] | None,
    ) -> np.ndarray:
        """The first `count` batches. `clock` is the run's steps so far, and its workers."""
        if not count:
            return np.zeros(0, np.float32)
        loop = self._loop(
            loss_fn, takes_step, tuple(tables) if isinstance(tables, list) else tables
        )
        batches, private = jax.device_put(batches, self._device), self._private
        if self.path == "native":
            token, private, losses = loop(
                self._view.start, private, batches, 0, count, self._steps, clock
            )
            if refused := np.asarray(token)[1]:
                raise intake.non_finite(f"The update of {refused} of the {count} steps")
            parts = [np.asarray(losses)[:count]]
        else:
            parts, period = [], self._rule.merge_every or self._merge_period(batches)
            for start in range(0, count, period):
                stop, replica = min(start + period, count), self._replica.check_out()
                replica, private, losses = loop(
                    replica, private, batches, start, stop, self._steps, clock
                )
                self._replica.merge(replica)
                parts.append(np.asarray(losses)[start:stop])
        self._private, self._steps = private, self._steps + count
        return np.concatenate(parts)

    def _merge_period(self, batches: Tree) -> int:
        """Long enough that a merge, which passes over every table, costs no more than the steps."""
        lookups = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(batches))
        rows = max(len(buffer) if buffer.ndim else 1 for buffer in self._buffers)
        return max(_MIN_MERGE_PERIOD, rows // max(1, lookups))


def _choose_path(path: str, buffers: list[np.ndarray]) -> str:
    obstacle = None
    if kernel.library() is None:
        obstacle = "jaxdist was installed without its kernel. Reinstall it with a C++17 compiler"
    elif any(buffer.dtype.kind != "f" for buffer in buffers):
        obstacle = "the kernel takes only real floating-point parameters and state"
    if path == "native" and obstacle:
        raise ValueError(f"path='native' cannot run: {obstacle}. path='replicas' needs no kernel.")
    if path == "auto":
        return "replicas" if obstacle or jax.default_backend() != "cpu" else "native"
    return path


def _writes(
    step: RowStep, worker: int, values: Tree, private: Tree, grads: Tree, taken: Any
) -> Any:
    return step.writes(values, private, grads, Context(taken + 1, worker, 1), None)


def _one_step(
    step: RowStep, memory: Memory, worker: int, carry: Tree, private: Tree, grads: Tree, taken: Any
) -> tuple[Tree, Tree]:
    carry, values = memory.read(carry, step.reads(rows_of(grads)))
    writes, private = _writes(step, worker, values, private, grads, taken)
    return memory.write(carry, writes), private


def _loop(
    step: RowStep,
    memory: Memory,
    worker: int,
    loss_fn: Callable[..., jax.Array],
    takes_step: bool,
    tables: Patterns | None,
) -> Callable[..., Any]:
    def loop(
        carry: Tree, private: Tree, batches: Tree, start: Any, stop: Any, taken: Any, clock: Any
    ) -> Any:
        def body(i: jax.Array, state: tuple[Tree, Tree, jax.Array]) -> tuple[Tree, Tree, jax.Array]:
            carry, private, losses = state
            batch = jax.tree.map(
                lambda x: jax.lax.dynamic_index_in_dim(
                    x, i, keepdims=False, allow_negative_indices=False
                ),
                batches,
            )
            extra = (taken + i,) if takes_step else ()
            carry, private, loss = step.train(
                memory,
                carry,
                private,
                lambda params: loss_fn(params, batch, *extra),
                tables,
                Context(taken + i + 1, worker, 1),
                clock and (clock[0] + i) // clock[1],
            )
            loss = trees.keep_dtypes(loss, losses)
            return (
                carry,
                private,
                jax.lax.dynamic_update_index_in_dim(
                    losses, loss, i, 0, allow_negative_indices=False
                ),
            )

        losses = jnp.zeros(len(jax.tree.leaves(batches)[0]), jnp.float32)
        return jax.lax.fori_loop(start, stop, body, (carry, private, losses))

    return jax.jit(loop, donate_argnums=0)
