"""Noticing the mistakes that leave a run of islands going, but for nothing."""

import warnings
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.base import meshes, trees
from jaxdist.base.trees import Tree
from jaxdist.islands.sites import Site

_SAMPLED_LEAVES, _SAMPLED_ENTRIES = 3, 4096
_MOST_WAITING, _EVIDENCE_SECONDS = 1 / 5, 1.0


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def mark(sent: Tree, site: Site) -> int:
    with site.scope():
        return int(_mark(sent))


def mark_frozen(frozen: Tree) -> int | None:
    leaves = [x for x in jax.tree.leaves(frozen) if hasattr(x, "dtype") and not trees.is_key(x)]
    with meshes.no_context():  # one at a time, since they may lie anywhere
        return hash(tuple(int(_mark(leaf)) for leaf in leaves)) if leaves else None


def compare_frozen(marks: Iterable[str | None]) -> None:
    if len(set(marks)) > 1:
        warn(
            "The islands' frozen leaves differ, and those are never sent. If they are a pretrained "
            "base, load the same one on every island. Leave other state out of params."
        )


@jax.jit
def _mark(tree: Tree) -> jax.Array:
    mark = jnp.uint32(0)
    for leaf in jax.tree.leaves(tree):
        words = jax.lax.bitcast_convert_type(jnp.real(leaf).astype(jnp.float32), jnp.uint32)
        for axis in range(leaf.ndim):  # so that the same values in another order differ
            words = (words ^ words >> 15) * (
                2 * jax.lax.broadcasted_iota("u4", leaf.shape, axis) + 3
            )
        mark = mark * 31 + words.sum(dtype=jnp.uint32)
    return mark


def about_marks(marks: list[int | None]) -> str | None:
    if len(marks) < 2 or None in marks or len(set(marks)) > 1:
        return None
    return (
        f"All {len(marks)} islands sent the same Δ in their first exchange, so they seem to be "
        "doing the same work. Seed or split the data with island.index."
    )


class Waiting:
    """Warns once if too much of the time goes in waiting."""

    def __init__(self) -> None:
        self._since: tuple[float, float] | None = None
        self._warned = False

    def observe(self, now: float, waited: float, overlap: int, link_seconds: float) -> None:
        """The first call only starts the clock: until then, islands wait for others to compile."""
        self._since = self._since or (now, waited)
        seconds, waited = now - self._since[0], waited - self._since[1]
        if not self._warned and waited > max(_EVIDENCE_SECONDS, _MOST_WAITING * seconds):
            self._warned = True
            warn(
                f"This island has spent {waited / seconds:.0%} of its time waiting for the others; "
                f"the latest exchange took {link_seconds:.3g} s. Raise overlap={overlap} until "
                "that many steps take as long, raise sync_every, or send less with a codec. If "
                "another island is slower, give it a smaller batch and weight, or use an open link."
            )


class Undoing:
    """Warns if the step after the first move takes that move back, judging from a few entries."""

    def __init__(self, leaves: list[jax.Array], fragments: int) -> None:
        self._places = sorted(range(len(leaves)), key=lambda i: -leaves[i].size)[:_SAMPLED_LEAVES]
        self._start, self._tries = self._sample(leaves), fragments
        self.is_pending = False

    def moved(self, before: list[jax.Array], after: list[jax.Array], steps: int) -> None:
        if self._tries:
            was, self._after = self._sample(before), self._sample(after)
            self._move, self._pace = self._after - was, (was - self._start) / steps
            # A move of a rounding error proves nothing.
            self.is_pending = bool(np.linalg.norm(self._move) > 1e-2 * np.linalg.norm(self._pace))
            self._tries = 0 if self.is_pending else self._tries - 1

    def stepped(self, leaves: list[jax.Array]) -> None:
        self.is_pending, move = False, self._move
        step = (self._sample(leaves) - self._after) / np.linalg.norm(move)
        along = move / np.linalg.norm(move)
        # If the move was undone, this is only how the step differs from the usual one.
        rest = step + along - self._pace / np.linalg.norm(move)
        by_chance = np.linalg.norm(rest) / np.sqrt(len(rest))
        if step @ along < -0.4 and abs(rest @ along) < 0.25 and by_chance < 0.1:
            warn(
                "The step after this island's first move took the move back, so the islands are "
                "not learning from each other. Train on from what sync returns. If the optimizer "
                "steps a master copy of the weights in its state, pass that copy to join and sync."
            )

    def _sample(self, leaves: list[jax.Array]) -> np.ndarray:
        with meshes.no_context():
            samples = [_strided(leaves[i].addressable_data(0)) for i in self._places]
        return np.concatenate(jax.device_get(samples)).astype(float)


@jax.jit
def _strided(leaf: jax.Array) -> jax.Array:
    return trees.widen(jnp.real(leaf.ravel()[:: 1 + leaf.size // _SAMPLED_ENTRIES]))
