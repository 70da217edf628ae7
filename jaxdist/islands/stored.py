"""An island's state, as a flat dict of arrays that any checkpoint library can hold."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxdist.base import counters, meshes, processes, trees
from jaxdist.base.trees import Leaf, Tree
from jaxdist.islands.model import Model
from jaxdist.islands.portion import Held, held_like
from jaxdist.islands.terms import Plan
from jaxdist.state import check_version

FORMAT = 1
_COUNTS = ("exchanges", "bytes_sent", "bytes_received")


class Stored(NamedTuple):
    """`moves` has, for each fragment in flight, the steps until its move, and the move."""

    step: int
    island: int
    counts: Mapping[str, int]
    held: Sequence[Held]
    moves: Mapping[int, tuple[int, Tree]]


class Layout:
    """Entries are named by their paths, such as `fragments.0.center.dense.kernel`."""

    def __init__(self, plan: Plan, model: Model, lockstep: bool) -> None:
        self._site = site = model.home
        held = [held_like(plan, part, site, lockstep) for part in model.parts]
        # On an open link the server has what is in flight, and a resumed island starts from there.
        self._overlaps = bool(lockstep and plan.rule.overlap)
        number = site.describe(jax.ShapeDtypeStruct((), jnp.int32), P())
        pair = site.describe(jax.ShapeDtypeStruct((2,), jnp.uint32), P())
        self._like = {
            **dict.fromkeys(("format", "step", "index"), number),
            **dict.fromkeys(_COUNTS, pair),
            "fragments": [
                one._asdict() | ({"move": one.center, "lands_in": number} if self._overlaps else {})
                for one in held
            ],
        }
        self._names = [".".join(path) for path in trees.paths(self._like)]
        if len(set(self._names)) < len(self._names):
            raise ValueError("Two leaves have the same path when joined by '.'. Rename one.")

    def abstract(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self._flat(self._like)

    def write(self, stored: Stored) -> dict[str, jax.Array]:
        fragments = [held._asdict() for held in stored.held]
        with self._site.scope():
            for j, fragment in enumerate(fragments if self._overlaps else ()):
                steps, move = stored.moves.get(j, (0, None))
                # A move is donated when it is made.
                new = jnp.copy if steps else jnp.zeros_like
                move = jax.tree.map(new, move if steps else fragment["center"])
                fragment |= {"move": move, "lands_in": np.int32(steps)}
            counts = {name: np.asarray(counters.of(stored.counts[name])) for name in _COUNTS}
        numbers = {"format": FORMAT, "step": stored.step, "index": stored.island}
        tree = {**jax.tree.map(np.int32, numbers), **counts, "fragments": fragments}
        return self._flat(self._site.put(tree, self._like))

    def read(self, state: Mapping[str, Leaf]) -> Stored:
        if not isinstance(state, Mapping) or "format" not in state:
            raise TypeError(
                f"state must be what Island.state() returned, but got a {type(state).__name__} "
                "that has no entry 'format'."
            )
        with meshes.no_context():
            check_version("This island's state", int(processes.local_part(state["format"])), FORMAT)
            self._check_fits(state)
            leaves = [state[name] for name in self._names]
            copies = [x.copy() if isinstance(x, np.ndarray) else x for x in leaves]
            tree = self._site.put(
                jax.tree.unflatten(jax.tree.structure(self._like), copies), self._like
            )
            fragments = tree["fragments"]
            steps = [int(fragment.get("lands_in", 0)) for fragment in fragments]
            return Stored(
                int(tree["step"]),
                int(tree["index"]),
                {name: counters.read(np.asarray(tree[name])) for name in _COUNTS},
                [Held(*(fragment[name] for name in Held._fields)) for fragment in fragments],
                {j: (left, fragments[j]["move"]) for j, left in enumerate(steps) if left},
            )

    def _check_fits(self, state: Mapping[str, Leaf]) -> None:
        def types(entries: Mapping[str, Leaf]) -> dict[str, str]:
            return {k: f"{trees.dtype_of(x)}{list(np.shape(x))}" for k, x in entries.items()}

        given, wanted = types(state), types(self.abstract())
        for name in (*wanted, *given):
            if given.get(name) != wanted.get(name):
                raise ValueError(
                    f"The entry {name} is {given.get(name, 'missing')} in state, but "
                    f"{wanted.get(name, 'missing')} here. Use the model, method and kind of link "
                    "that it was saved with, or join without it."
                )

    def _flat(self, tree: Tree) -> dict[str, Leaf]:
        return dict(zip(self._names, jax.tree.leaves(tree), strict=True))
