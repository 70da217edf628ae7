"""One fragment of an open run's center, and the arithmetic of its rounds."""

import collections
import statistics
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxdist import exchange
from jaxdist.base import finite, trees
from jaxdist.base.trees import Tree
from jaxdist.codecs import feedback, wire
from jaxdist.codecs.feedback import filled_leaves
from jaxdist.islands.members import MISSES
from jaxdist.islands.portion import Held, Portion
from jaxdist.islands.sites import Site
from jaxdist.islands.terms import Plan
from jaxdist.rule import Context

_CLIP_ABOVE, _CLIP_ROUNDS = 10, 7


class Update(NamedTuple):
    """Takes an island's copy to `version`: encoded `changes`, or else the center's `leaves`."""

    version: int
    changes: list[list[np.ndarray]]
    leaves: list[np.ndarray] | None


class Center:
    """A round holds one sum, however many islands there are.

    Attributes:
        held: With a codec, its feedback is what the answers have left out so far.
        version: How many rounds have changed the center.
        norms: The largest sound Δ of each recent round.
    """

    def __init__(self, plan: Plan, part: Tree, site: Site) -> None:
        self._plan, self._site = plan, site
        self._portion = portion = Portion(plan, part, site, whole=True, keeps_shared=True)
        self.like, self.version, self.outer_norm = portion.like, 0, 0.0
        self.norms: collections.deque[float] = collections.deque(maxlen=_CLIP_ROUNDS)
        self._answer_bytes = max(1, trees.nbytes(portion.answers.shapes))
        # Past the center's own size, that is the shorter way to catch up.
        kept = max(MISSES + 1, trees.nbytes(self.like.center) // self._answer_bytes)
        self._changes: collections.deque[list[np.ndarray]] = collections.deque(maxlen=kept)
        self._zeros = site.jit(trees.wide_zeros, None)
        self._absorb = site.jit(self._absorbed, None)
        self._close = site.jit(self._closed, None)
        self._total: Tree = None
        self._weights: list[float] = []
        self._sound: list[float] = []

    def found(self, leaves: list[np.ndarray]) -> None:
        self.held: Held = self._portion.start(self._portion.center_of(leaves))

    def absorb(
        self, arrays: list[np.ndarray], weight: float, context: Context
    ) -> tuple[bool, list[np.ndarray] | None]:
        """Returns whether the Δ was clipped, and its contribution if the rule makes one of it."""
        shapes = self._portion.messages.shapes
        got, wanted = ([(np.shape(x), trees.dtype_of(x)) for x in xs] for xs in (arrays, shapes))
        if got != wanted:
            raise ValueError(f"A Δ of {got} does not fit this run's {wanted}, and was dropped.")
        bound = _CLIP_ABOVE * statistics.median(self.norms) if self.norms else np.inf
        total = self._zeros(self.held.center) if self._total is None else self._total
        numbers = np.array([weight, min(bound, np.finfo("f4").max)], np.float32)
        total, own, norm, is_finite = self._absorb(
            self.held.center, total, arrays, numbers, context
        )
        if not is_finite:
            raise finite.non_finite("This island's Δ")
        self._total, is_clipped = total, float(norm) > bound
        self._weights.append(weight)
        if not is_clipped:
            self._sound.append(float(norm))
        return is_clipped, own and jax.device_get(own)

    def close(self, context: Context, early: bool) -> bool:
        """Returns False, and changes nothing, if the round would leave the center not finite."""
        total, weights, sound = self._total, self._weights, self._sound
        self._total, self._weights, self._sound = None, [], []
        count, mean_weight = np.int32(len(weights)), np.float32(np.mean(weights))
        held, change, norm = self._close(
            self.held, total, count, mean_weight, context, np.bool_(early)
        )
        if change is not None:
            held = held._replace(center=self._portion.follow(held.center, change))
        with self._site.scope():
            if not finite.is_finite((held.center, held.shared)):
                return False
        self.held, self.version, self.outer_norm = held, self.version + 1, float(norm)
        if change is not None:
            self._changes.append(jax.device_get(change))
        # If every Δ is over the bound, it is the run that has changed, and the bound follows.
        largest = max(sound) if sound else _CLIP_ABOVE * statistics.median(self.norms)
        if largest and not early:
            self.norms.append(largest)
        return True

    def since(self, version: int) -> Update:
        missed = list(self._changes)[max(0, len(self._changes) - (self.version - version)) :]
        if len(missed) == self.version - version:
            return Update(self.version, missed, None)
        return Update(self.version, [], self.leaves())

    def length_of(self, update: Update) -> int:
        """In units of one round's answer."""
        return trees.nbytes((update.changes, update.leaves)) // self._answer_bytes

    def leaves(self) -> list[np.ndarray]:
        return jax.device_get(jax.tree.leaves(self.held.center))

    def _absorbed(
        self,
        center: Tree,
        total: Tree,
        arrays: list[jax.Array],
        numbers: jax.Array,
        context: Context,
    ) -> Tree:
        rule, message, (weight, bound) = (
            self._plan.rule,
            self._portion.messages.unpack(arrays),
            numbers,
        )
        _, own = exchange.absorb(rule, center, None, message, None, context)
        norm = feedback.norm_of(own)
        weight *= jnp.where(norm > bound, bound / norm, 1)
        total, _ = exchange.absorb(rule, center, total, message, weight, context)
        return (
            total,
            filled_leaves(own) if rule.meets else None,
            norm,
            trees.all_finite((own, total)),
        )

    def _closed(
        self,
        held: Held,
        total: Tree,
        count: jax.Array,
        mean_weight: jax.Array,
        context: Context,
        early: jax.Array,
    ) -> Tree:
        """With a codec, the center has yet to move, by what the islands will decode."""
        rule, center = self._plan.rule, held.center
        change, shared = exchange.close(
            rule, center, held.shared, total, count, context, mean_weight=mean_weight, early=early
        )
        if self._plan.codec is None:
            return (
                Held(optax.apply_updates(center, change), shared, None),
                None,
                optax.tree.norm(change),
            )
        key = jax.random.fold_in(wire.key_for(context.step, context.round), 1)
        answer, left = self._portion.answers.pack(change, held.feedback, key)
        return (
            Held(center, shared, trees.keep_dtypes(left, held.feedback)),
            answer,
            optax.tree.norm(change),
        )
