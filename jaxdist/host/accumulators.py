"""Sharing updates between threads without a server, after Deeplearning4j's accumulators."""

import threading
from collections.abc import Callable
from queue import Empty, Queue
from typing import Any, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import optax

from jaxdist import arguments, trees
from jaxdist.algorithms.gradient_sharing import DEFAULT_CODEC
from jaxdist.codecs import wire
from jaxdist.codecs.base import Codec
from jaxdist.host import intake
from jaxdist.host.mailboxes import Mailboxes
from jaxdist.sparse import rows
from jaxdist.state import FORMAT_VERSION, check_version
from jaxdist.trees import Tree

StepFn: TypeAlias = Callable[[Tree, Tree], Tree]

_scale, _apply_updates = jax.jit(trees.scale), jax.jit(optax.apply_updates)


@runtime_checkable
class GradientsAccumulator(Protocol):
    """Delivers each update to each worker exactly once, and never waits for a slow one.

    A worker's backlog is merged into one sum. An accumulator can be pickled, pending updates and
    residuals included; threads and the external source must then be attached again.
    """

    def touch(self, slot: int | None = None) -> int:
        """Binds this thread to a worker's slot, a free one by default, and returns the slot.

        The slot decides the device. Other methods call this if the thread has not.
        """

    def store_update(self, update: Tree) -> None:
        """Offers an optax-signed update to every worker, this one included."""

    def receive_update(self, update: Tree) -> None:
        """Takes a params-shaped update from outside, for every worker."""

    def apply_update(
        self, params: Tree, *, alpha: float = 1.0, step_fn: StepFn = optax.apply_updates
    ) -> Tree:
        """Returns `step_fn(params, alpha * the sum of what is pending for this worker)`."""

    def set_external_source(self, queue: Queue[Tree] | None) -> None:
        """Has `apply_update` first drain `queue` of updates, for every worker."""

    def reset(self) -> None:
        """Drops pending updates and residuals."""


class BasicGradientsAccumulator(GradientsAccumulator):
    """A `GradientsAccumulator` that shares updates whole.

    Args:
        like: The parameters, for their shapes.
        workers: The number of slots.
    """

    _codec: Codec | None = None

    def __init__(self, like: Tree, *, workers: int) -> None:
        self._like = intake.shapes_of(like)
        zeros = jax.tree.map(jnp.zeros_like, self._like)
        self._boxes = Mailboxes(zeros, arguments.whole_number("workers", workers), self._codec)
        self._threads: dict[int, threading.Thread] = {}
        self._bound = threading.local()
        self._source: Queue[Tree] | None = None

    def touch(self, slot: int | None = None) -> int:
        if slot is None and hasattr(self._bound, "slot"):
            return self._bound.slot
        slots = range(len(self._boxes.sums))
        with self._boxes.lock:
            if slot is None:
                unused = [i for i in slots if i not in self._threads]
                free = unused or [i for i in slots if not self._threads[i].is_alive()]
                if not free:
                    raise ValueError(
                        f"All {len(slots)} slots belong to live threads. Raise workers."
                    )
                slot = free[0]
            intake.check_worker_id(slot, len(slots))
            self._threads[slot], self._bound.slot = threading.current_thread(), slot
        return slot

    def store_update(self, update: Tree) -> None:
        self.touch()
        self.receive_update(update)

    def receive_update(self, update: Tree) -> None:
        device = self._boxes.devices[getattr(self._bound, "slot", 0)]
        update = intake.checked("the update", update, self._like, device)
        with self._boxes.lock:
            self._boxes.post(update)

    def apply_update(
        self, params: Tree, *, alpha: float = 1.0, step_fn: StepFn = optax.apply_updates
    ) -> Tree:
        slot = self.touch()
        trees.check_same_shapes("params", params, "the accumulator", self._like)
        self._drain()
        with self._boxes.lock:
            pending = self._boxes.take(slot)
        try:
            step_fn = _apply_updates if step_fn is optax.apply_updates else step_fn
            return step_fn(
                intake.to_device(params, self._boxes.devices[slot]), _scale(pending, alpha)
            )
        except BaseException:
            with self._boxes.lock:
                self._boxes.post(pending, [slot])
            raise

    def _drain(self) -> None:
        if (source := self._source) is None:
            return
        with self._boxes.lock:  # or another worker could miss an update that is in between
            for _ in range(source.qsize()):
                try:
                    update = source.get_nowait()
                except Empty:
                    return
                try:
                    self.receive_update(update)
                finally:
                    source.task_done()

    def set_external_source(self, queue: Queue[Tree] | None) -> None:
        self._source = queue if queue is None else arguments.instance("queue", queue, Queue)

    def reset(self) -> None:
        with self._boxes.lock:
            for slot in range(len(self._boxes.sums)):
                self._boxes.take(slot)

    def __getstate__(self) -> dict[str, Any]:
        with self._boxes.lock:
            pending = jax.tree.map(lambda x: jax.device_get(x).copy(), self._boxes.sums)
        return {"format": FORMAT_VERSION, "pending": pending}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        check_version("This accumulator", saved["format"])
        BasicGradientsAccumulator.__init__(self, saved["pending"][0], workers=len(saved["pending"]))
        self._boxes.sums = list(map(intake.copy_to, saved["pending"], self._boxes.devices))


class EncodedGradientsAccumulator(BasicGradientsAccumulator):
    """A `GradientsAccumulator` whose `store_update` encodes, keeping a residual for each worker.

    Args:
        like: The parameters, for their shapes.
        workers: The number of slots.
        codec: The format, by default `codecs.threshold()`.
    """

    def __init__(self, like: Tree, *, workers: int, codec: Codec = DEFAULT_CODEC) -> None:
        intake.check_codec(codec)
        self._codec: Codec = codec
        super().__init__(like, workers=workers)

        @jax.jit
        def encode(update: Tree, feedback: Tree, count: int, slot: int) -> tuple[jax.Array, Tree]:
            rows.refuse_codec(update)
            return wire.encode(codec, update, feedback, wire.key_for(count, slot))

        self._encode = encode
        self.reset()

    def store_update(self, update: Tree) -> None:
        slot = self.touch()
        update = intake.checked("the update", update, self._like, self._boxes.devices[slot])
        while True:
            count, feedback = before = self._senders[slot]
            words, feedback = self._encode(update, feedback, count, slot)
            with self._boxes.lock:
                if self._senders[slot] is before:  # else a reset came in between
                    self._boxes.post_encoded(words)
                    self._senders[slot] = (count + 1, feedback)
                    return

    def reset(self) -> None:
        with self._boxes.lock:
            super().reset()
            fresh = wire.init(self._codec, self._boxes.sums[0])
            self._senders = [(0, intake.copy_to(fresh, device)) for device in self._boxes.devices]

    def __getstate__(self) -> dict[str, Any]:
        with self._boxes.lock:
            senders = [
                (count, jax.device_get(jax.tree.leaves(state))) for count, state in self._senders
            ]
            return {**super().__getstate__(), "codec": self._codec, "senders": senders}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        check_version("This accumulator", saved["format"])
        pending, devices = saved["pending"], map(intake.device_for, range(len(saved["pending"])))
        EncodedGradientsAccumulator.__init__(
            self, pending[0], workers=len(pending), codec=saved["codec"]
        )
        structure = jax.tree.structure(self._senders[0][1])
        for slot, (device, (count, leaves)) in enumerate(
            zip(devices, saved["senders"], strict=True)
        ):
            self._boxes.sums[slot] = intake.copy_to(pending[slot], device)
            self._senders[slot] = (
                count,
                intake.copy_to(jax.tree.unflatten(structure, leaves), device),
            )
