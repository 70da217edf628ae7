"""One worker's steps on shared buffers, by the kernel or by a replica that is merged."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.base import devices, finite
from jaxdist.base.trees import Count, Tree
from jaxdist.lock_free import kernel
from jaxdist.lock_free.buffers import Buffers
from jaxdist.lock_free.merged_replica import ON_DEVICE, MergedReplica
from jaxdist.lock_free.row_step import Memory, RowStep, Writes, rows_of
from jaxdist.rule import Context, LockFree, Rule
from jaxdist.sparse.program import Patterns

Loss: TypeAlias = Callable[..., jax.Array]

_MIN_MERGE_PERIOD = 32
_at = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
_set_at = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)


class Stepper:
    """Use it from one thread.

    Attributes:
        path: "native" or "replicas".
        private: The optimizer state that is this worker's own, on its `device`.
    """

    def __init__(self, shared: Buffers, rule: Rule, options: LockFree, worker: int) -> None:
        self.row_step = step = RowStep(rule, options.inner, shared.like)
        state = shared.state(step.state_key, lambda: step.init(shared.snapshot())[0])
        self._buffers, self._merge_every = [*shared.parameters, *state], options.merge_every
        self.path = _choose_path(options.path, self._buffers)
        if self.path == "native":
            self.device = jax.local_devices(backend="cpu")[0]
            self._view = kernel.View(self._buffers, options.atomic)
            memory = Memory(self._view.read, kernel.write)
        else:
            self.device, memory = devices.device_for(worker), ON_DEVICE
            self._replica = MergedReplica(shared, self._buffers, self.device)
        self.private = devices.copy_to(step.init_private(shared.parameters), self.device)
        self.steps = 0
        # Each worker compiles its own programs: threads that share one contend inside XLA.
        programs = _Programs(step, memory, worker)
        self._writes, self._native_step = jax.jit(programs.writes), jax.jit(programs.one_step)
        self._loop = functools.lru_cache(8)(programs.loop)

    def step(self, grads: Tree) -> None:
        leaves = devices.to_device(self.row_step.leaves_of(grads), self.device)
        if self.path == "native":
            token, private = self._native_step(self._view.start, self.private, leaves, self.steps)
            if np.asarray(token)[1]:
                raise finite.non_finite("The step")
        else:
            values = self._replica.read(self.row_step.reads(jax.device_get(rows_of(leaves))))
            writes, private = self._writes(values, self.private, leaves, self.steps)
            self._replica.write(writes)
        self.private, self.steps = private, self.steps + 1

    def run(
        self,
        loss_fn: Loss,
        takes_step: bool,
        tables: Patterns | None,
        batches: Tree,
        count: int,
        clock: tuple[int, int] | None,
    ) -> np.ndarray:
        """The first `count` batches. `clock` is the run's steps so far, and its workers."""
        if not count:
            return np.zeros(0, np.float32)
        tables = tuple(tables) if isinstance(tables, list) else tables
        loop, when = self._loop(loss_fn, takes_step, tables), (self.steps, clock)
        batches, private = jax.device_put(batches, self.device), self.private
        if self.path == "native":
            token, private, losses = loop(self._view.start, private, batches, (0, count), *when)
            if refused := np.asarray(token)[1]:
                raise finite.non_finite(f"The update of {refused} of the {count} steps")
            parts = [np.asarray(losses)[:count]]
        else:
            parts, period = [], self._merge_every or self._merge_period(batches)
            for start in range(0, count, period):
                stop, replica = min(start + period, count), self._replica.check_out()
                replica, private, losses = loop(replica, private, batches, (start, stop), *when)
                self._replica.merge(replica)
                parts.append(np.asarray(losses)[start:stop])
        self.private, self.steps = private, self.steps + count
        return np.concatenate(parts)

    def _merge_period(self, batches: Tree) -> int:
        """Long enough that a merge, which passes over every table, costs no more than the steps."""
        lookups = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(batches))
        rows = max(len(buffer) if buffer.ndim else 1 for buffer in self._buffers)
        return max(_MIN_MERGE_PERIOD, rows // max(1, lookups))


def _choose_path(path: str, buffers: list[np.ndarray]) -> str:
    if path == "replicas" or (path == "auto" and jax.default_backend() != "cpu"):
        return "replicas"
    obstacle = kernel.obstacle()
    if any(buffer.dtype.kind != "f" for buffer in buffers):
        obstacle = "the kernel takes only real floating-point parameters and state"
    if path == "native" and obstacle:
        raise ValueError(f"path='native' cannot run: {obstacle}. path='replicas' needs no kernel.")
    return "replicas" if obstacle else "native"


class _Programs(NamedTuple):
    """What a `Stepper` compiles. It holds no buffer, since JAX's caches may outlive the worker."""

    step: RowStep
    memory: Memory
    worker: int

    def writes(self, values: Tree, private: Tree, grads: Tree, taken: Count) -> tuple[Writes, Tree]:
        return self.step.writes(values, private, grads, Context(taken + 1, self.worker, 1), None)

    def one_step(self, carry: Tree, private: Tree, grads: Tree, taken: Count) -> tuple[Tree, Tree]:
        carry, values = self.memory.read(carry, self.step.reads(rows_of(grads)))
        writes, private = self.writes(values, private, grads, taken)
        return self.memory.write(carry, writes), private

    def loop(self, loss_fn: Loss, takes_step: bool, tables: Patterns | None) -> Callable[..., Tree]:
        def loop(carry: Tree, private: Tree, batches: Tree, span: Tree, *when: Tree) -> Tree:
            taken, clock = when

            def body(i: jax.Array, state: Tree) -> Tree:
                batch = jax.tree.map(lambda x: _at(x, i, keepdims=False), batches)

                def loss(params: Tree) -> jax.Array:
                    return loss_fn(params, batch, *([taken + i] if takes_step else []))

                now = Context(taken + i + 1, self.worker, 1), clock and (clock[0] + i) // clock[1]
                *new, value = self.step.train(self.memory, state[:2], loss, tables, *now)
                return *new, _set_at(state[2], value.astype(jnp.float32), i, 0)

            losses = jnp.zeros(len(jax.tree.leaves(batches)[0]), jnp.float32)
            return jax.lax.fori_loop(span[0], span[1], body, (carry, private, losses))

        return jax.jit(loop, donate_argnums=0)
