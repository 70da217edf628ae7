"""Delivering every update to every worker once, in bounded memory."""

import functools
import threading
from typing import Any

import jax
import optax

from jaxdist import trees
from jaxdist.codecs import wire
from jaxdist.codecs.base import Codec
from jaxdist.host import intake
from jaxdist.host.hub import Hub, check_encoded
from jaxdist.host.server import Reply
from jaxdist.rule import Context, Rule
from jaxdist.trees import Tree

_add = jax.jit(optax.apply_updates, donate_argnums=0)
_zeros = jax.jit(trees.wide_zeros, keep_unused=True)


class Mailboxes:
    """One running sum for each worker, on that worker's device. Hold `lock` for every call."""

    def __init__(self, like: Tree, count: int, codec: Codec | None) -> None:
        self.lock = threading.RLock()
        self.devices = [intake.device_for(slot) for slot in range(count)]
        self.sums = [intake.copy_to(trees.wide_zeros(like), device) for device in self.devices]
        if codec:
            self._add_encoded = jax.jit(
                functools.partial(wire.add_decoded, codec), donate_argnums=0
            )

    def post(self, update: Tree, slots: Any = None) -> None:
        for slot in slots or range(len(self.sums)):
            self.sums[slot] = _add(self.sums[slot], intake.to_device(update, self.devices[slot]))

    def post_encoded(self, words: jax.Array) -> None:
        for slot, device in enumerate(self.devices):
            self.sums[slot] = self._add_encoded(self.sums[slot], intake.to_device(words, device))

    def take(self, slot: int) -> Tree:
        total, self.sums[slot] = self.sums[slot], _zeros(self.sums[slot])
        return total


class Broadcast(Hub):
    """No owner: each worker applies everyone's messages to a replica of its own.

    One more replica than there are workers serves evaluation.
    """

    def __init__(self, rule: Rule, params: Tree, workers: int, codec: Codec | None) -> None:
        super().__init__(workers)
        self._like, self._codec = intake.shapes_of(params), codec
        self.load_arrays({"center": params})

        @jax.jit
        def apply(params: Tree, total: Tree) -> Tree:
            change, _ = rule.commit(None, params, total, 1, Context(0, 0, workers))
            return optax.apply_updates(params, change)

        self._apply = apply

    def pull(self, worker: int, *request: Any) -> tuple[Tree, int]:
        with self._boxes.lock:
            self._replicas[worker] = self._apply(self._replicas[worker], self._boxes.take(worker))
            return self._replicas[worker], self.version

    def push(
        self, worker: int, fragment: int, message: Tree, version: int, clock: int | None
    ) -> Reply:
        if self._codec:
            check_encoded(message, worker)
        else:
            intake.check_finite("the update", message)
        with self._boxes.lock, self.lock:
            (self._boxes.post_encoded if self._codec else self._boxes.post)(message)
            self.count_push(worker, self.staleness_of(version), message)
            self.bytes_received += (self.workers - 1) * trees.nbytes(message)
            self.version += 1
            return Reply(True, self.version)

    def model(self) -> Tree:
        return trees.keep_dtypes(self.pull(self.workers)[0], self._like)

    def arrays(self) -> dict[str, Tree]:
        return {"center": self.model(), "shared": (None,)}

    def load_arrays(self, arrays: dict[str, Tree]) -> None:
        self._boxes = Mailboxes(arrays["center"], self.workers + 1, self._codec)
        self._replicas = [
            intake.copy_to(arrays["center"], device) for device in self._boxes.devices
        ]
