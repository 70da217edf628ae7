"""What Hogwild workers compile, once for all those that step alike."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxdist.base.trees import Count, Tree
from jaxdist.lock_free.row_step import Memory, RowStep, Writes, rows_of
from jaxdist.rule import Context
from jaxdist.sparse.program import Patterns

Loss: TypeAlias = Callable[..., jax.Array]

# XLA's defaults on a CPU suit large arrays, and a step's are tiny. Above this level LLVM unrolls a
# short row and then vectorises across rows, by shuffles; a library call outweighs a small sum.
_FOR_SMALL_ARRAYS = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
    ),
}
_at = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
_set_at = functools.partial(jax.lax.dynamic_update_index_in_dim, allow_negative_indices=False)


class Programs:
    """Jitted functions of the worker's number. They hold no buffer, since caches may outlive it."""

    def __init__(self, step: RowStep, memory: Memory, device: jax.Device) -> None:
        options = _known_options() if device.platform == "cpu" else None
        self.writes = jax.jit(functools.partial(_writes, step))
        self.one_step = jax.jit(functools.partial(_one_step, step, memory))
        self.loop = functools.lru_cache(8)(
            lambda *task: jax.jit(
                functools.partial(_loop, step, memory, *task),
                donate_argnums=0,
                compiler_options=options,
            )
        )


@functools.cache
def _known_options() -> dict[str, Tree] | None:
    """XLA drops options from one release to the next, and refuses those that it does not know."""
    try:
        jax.jit(lambda: 0, compiler_options=_FOR_SMALL_ARRAYS).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return _FOR_SMALL_ARRAYS


def _writes(
    step: RowStep, values: Tree, private: Tree, grads: Tree, worker: Count, taken: Count
) -> tuple[Writes, Tree]:
    return step.writes(values, private, grads, Context(taken + 1, worker, 1), None)


def _one_step(
    step: RowStep, memory: Memory, carry: Tree, private: Tree, grads: Tree, *when: Count
) -> tuple[Tree, Tree]:
    carry, values = memory.read(carry, step.reads(rows_of(grads)))
    writes, private = _writes(step, values, private, grads, *when)
    return memory.write(carry, writes), private


def _loop(
    step: RowStep,
    memory: Memory,
    loss_fn: Loss,
    takes_step: bool,
    tables: Patterns | None,
    carry: Tree,
    private: Tree,
    batches: Tree,
    span: tuple[Count, Count],
    worker: Count,
    taken: Count,
    clock: tuple[Count, Count] | None,
) -> Tree:
    def body(i: jax.Array, state: Tree) -> Tree:
        batch = jax.tree.map(lambda x: _at(x, i, keepdims=False), batches)

        def loss(params: Tree) -> jax.Array:
            return loss_fn(params, batch, *([worker, taken + i] if takes_step else []))

        now = Context(taken + i + 1, worker, 1), (clock[0] + i) // clock[1] if clock else None
        *new, value = step.train(memory, state[:2], loss, tables, *now)
        return *new, _set_at(state[2], value.astype(jnp.float32), i, 0)

    losses = jnp.zeros(len(jax.tree.leaves(batches)[0]), jnp.float32)
    return jax.lax.fori_loop(*span, body, (carry, private, losses))
