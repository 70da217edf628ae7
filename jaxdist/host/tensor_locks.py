"""Workers step the shared parameters themselves, holding one tensor's lock at a time."""

import contextlib
import threading
from typing import Any

import jax
import optax

from jaxdist import trees
from jaxdist.codecs import wire
from jaxdist.codecs.base import Codec
from jaxdist.fragments import Fragments
from jaxdist.host import intake
from jaxdist.host.clock import set_clock
from jaxdist.host.hub import Hub
from jaxdist.host.server import Reply
from jaxdist.host.splitting import Slice, TracedStep
from jaxdist.rule import Context, Rule
from jaxdist.trees import Tree

_MAX_LOCKS = 16  # each costs a compilation, and a call on every step


class _Shard:
    """Some tensors and their optimizer state, with its own copy of scalars such as step counts."""

    def __init__(self, part: Slice, tensors: int) -> None:
        self.lock = threading.Lock()
        self.values: dict[int, jax.Array] = {}
        self.places = part.outputs

        def step(params: dict[int, Any], state: dict[int, Any], arguments: dict[int, Any]) -> Any:
            given = params | state | arguments
            new = dict(zip(part.outputs, part.run(*(given[i] for i in part.inputs)), strict=True))
            return {i: new.pop(i) for i in state}, new  # state first, to get its own buffers back

        self._step = jax.jit(step, donate_argnums=1)  # readers may still hold the parameters
        self._tensors, self._inputs = tensors, part.inputs

    def step(self, arguments: dict[int, Any]) -> None:
        with self.lock:
            params = {i: x for i, x in self.values.items() if i < self._tensors}
            state = {i: x for i, x in self.values.items() if i >= self._tensors}
            state, params = self._step(
                params, state, {i: arguments[i] for i in self._inputs if i in arguments}
            )
            self.values = params | state


class TensorLocks(Hub):
    """The step is traced whole and then cut, so masks and clipping by global norm stay right.

    An optimizer whose state ties the tensors together gets a single lock.
    """

    def __init__(self, rule: Rule, params: Tree, workers: int, codec: Codec | None) -> None:
        super().__init__(workers)
        self._like, self._device = intake.shapes_of(params), intake.device_for(0)
        self._decode = codec and jax.jit(lambda words: wire.decode(codec, words, self._like))
        params = intake.to_device(params, self._device)
        carry = intake.copy_to((params, rule.init_shared(params)), self._device)
        self._structure, self._tensors = jax.tree.structure(carry), len(jax.tree.leaves(params))

        def step(carry: Tree, grads: Tree, clock: jax.Array) -> Tree:
            context = Context(clock + 1, 0, workers)
            change, shared = rule.commit(
                set_clock(carry[1], clock), carry[0], trees.widen(grads), 1, context
            )
            return optax.apply_updates(carry[0], change), trees.keep_dtypes(shared, carry[1])

        grads = jax.eval_shape(trees.widen, self._like) if codec else self._like
        traced = TracedStep(step, carry, grads, 0)
        self._first_argument = traced.carried
        self._shards = [_Shard(part, self._tensors) for part in self._cut(traced, carry)]
        self.load_arrays({"center": carry[0], "shared": (carry[1],)})

    def _cut(self, traced: TracedStep, carry: Tree) -> list[Slice]:
        leaves, places = jax.tree.leaves(carry), list(range(self._tensors))
        groups = Fragments(leaves[: self._tensors], _MAX_LOCKS).split(places)
        parts = [traced.slice(set(jax.tree.leaves(group))) for group in groups]
        if unread := set(range(traced.carried)).difference(*(part.outputs for part in parts)):
            parts[0] = traced.slice(unread.union(parts[0].outputs))
        held = [i for part in parts for i in part.outputs if i < self._tensors or leaves[i].ndim]
        return parts if len(held) == len(set(held)) else [traced.slice(set(range(traced.carried)))]

    def pull(self, worker: int, *request: Any) -> tuple[Tree, int]:
        with self.lock:
            self.bytes_received += trees.nbytes(self._like)
            version = self.version
        return self.model(), version

    def push(
        self, worker: int, fragment: int, message: Tree, version: int, clock: int | None
    ) -> Reply:
        grads = self._decode(intake.to_device(message, self._device)) if self._decode else message
        grads = intake.checked("the gradients", grads, self._like, self._device)
        arguments = dict(enumerate([*jax.tree.leaves(grads), clock], self._first_argument))
        for shard in self._shards:
            shard.step(arguments)
        with self.lock:
            self.count_push(worker, self.staleness_of(version), message)
            self.version += 1
            return Reply(True, self.version)

    def _leaves(self) -> list[jax.Array]:
        values = {i: x for shard in reversed(self._shards) for i, x in shard.values.items()}
        return [values[i] for i in range(len(values))]

    def model(self) -> Tree:
        return jax.tree.unflatten(jax.tree.structure(self._like), self._leaves()[: self._tensors])

    def arrays(self) -> dict[str, Tree]:
        with contextlib.ExitStack() as stack:
            for shard in self._shards:
                stack.enter_context(shard.lock)
            center, shared = jax.tree.unflatten(self._structure, self._leaves())
            return intake.copy_to({"center": center, "shared": (shared,)}, self._device)

    def load_arrays(self, arrays: dict[str, Tree]) -> None:
        leaves = jax.tree.leaves((arrays["center"], arrays["shared"]))
        for shard in self._shards:
            shard.values = intake.copy_to({i: leaves[i] for i in shard.places}, self._device)
