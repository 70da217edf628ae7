"""A fragment's message as the arrays that cross a link."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxdist.base import meshes
from jaxdist.base.trees import Tree
from jaxdist.codecs import shards, wire
from jaxdist.codecs.base import Codec
from jaxdist.codecs.feedback import Feedback, filled_leaves, with_filled_leaves
from jaxdist.islands.sites import Site


class Messages:
    """Without a codec, the message's own leaves. With one, words, in a row for each shard.

    Leaves that are sharded over the same axes share an array. If `whole`, each leaf is encoded as
    one, so that islands that are sharded differently understand each other.

    Attributes:
        shapes: Of the arrays. Processes that hold copies of a shard each get a part of its message.
    """

    def __init__(self, codec: Codec | None, like: Tree, site: Site, whole: bool) -> None:
        self._codec, self._like, self._mesh = codec, like, site.mesh
        leaves = filled_leaves(like)
        self._specs = [P() if site.mesh is None else x.sharding.spec for x in leaves]
        self._kinds: dict[tuple[str, ...], list[int]] = {}
        arrays, specs = leaves, self._specs
        if codec is not None:
            for i, leaf in enumerate(leaves):
                if whole or not self._can_cut(leaf.size, self._specs[i]):
                    self._specs[i] = P()
                axes = meshes.axes_in(self._specs[i])
                order = site.mesh.axis_names if site.mesh else ()
                self._kinds.setdefault(tuple(a for a in order if a in axes), []).append(i)
            arrays = [self._words(codec, cut, site) for cut in self._kinds]
            specs = [P(cut or None) for cut in self._kinds]
        self.shapes = [
            site.describe(x, site.spread(spec, x.shape) if site.processes > 1 else spec)
            for x, spec in zip(arrays, specs, strict=True)
        ]

    def pack(self, message: Tree, state: Tree, key: jax.Array) -> tuple[list[jax.Array], Tree]:
        """Returns the arrays, and the codec's new state."""
        if (codec := self._codec) is None:
            return filled_leaves(message), state
        if not self._kinds:
            return [], state
        if self._mesh is None:
            words, state = wire.encode(codec, message, state, key)
            return [words[None]], state
        per_leaf = (filled_leaves(message), filled_leaves(state.residual), state.codec)
        nothing_clipped = jax.tree.map(jnp.zeros_like, state.clipped_norm)
        arrays, norms = [], []
        results: dict[int, tuple[jax.Array, Tree]] = {}
        for (cut, places), like in zip(self._kinds.items(), self.shapes, strict=True):

            def encode(values: Tree, before: Feedback, key: jax.Array, cut: Tree = cut) -> Tree:
                key = jax.random.fold_in(key, jax.lax.axis_index(cut)) if cut else key
                words, after = wire.encode(codec, values, before, key)
                small = words, after.codec, after.clipped_norm
                return after.residual, jax.tree.map(lambda x: x[None], small)

            values, residuals, states = ([items[i] for i in places] for items in per_leaf)
            specs = [self._specs[i] for i in places]
            residuals, (words, states, norm) = jax.shard_map(
                encode,
                mesh=self._mesh,
                in_specs=(specs, Feedback._make([specs, *[P()] * 4]), P()),
                out_specs=(specs, P(cut or None)),
                check_vma=False,
            )(values, Feedback(residuals, tuple(states), nothing_clipped, {}, {}), key)
            arrays.append(jnp.pad(words, ((0, 0), (0, like.shape[1] - words.shape[1]))))
            norms.append(norm)
            results.update(zip(places, zip(residuals, states, strict=True), strict=True))
        residuals, states = map(list, zip(*(results[i] for i in sorted(results)), strict=True))
        return arrays, shards.merged(codec, state, residuals, states, norms)

    def unpack(self, arrays: list[jax.Array]) -> Tree:
        """What the arrays stand for."""
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self._like)
        if (codec := self._codec) is None:
            return with_filled_leaves(zeros, arrays)
        leaves: dict[int, jax.Array] = {}
        for (cut, places), words in zip(self._kinds.items(), arrays, strict=True):

            def decode(words: jax.Array, like: Tree) -> Tree:
                return wire.decode(codec, words[0], like)

            specs, like = [self._specs[i] for i in places], filled_leaves(zeros)
            if self._mesh:
                options: Tree = {"in_specs": (P(cut or None), specs), "out_specs": specs}
                decode = jax.shard_map(decode, mesh=self._mesh, check_vma=False, **options)
            leaves.update(zip(places, decode(words, [like[i] for i in places]), strict=True))
        return with_filled_leaves(zeros, [leaves[i] for i in sorted(leaves)])

    def _can_cut(self, size: int, spec: P) -> bool:
        return bool(
            self._codec and self._mesh and shards.can_cut(self._codec, size, spec, self._mesh)
        )

    def _words(self, codec: Codec, cut: tuple[str, ...], site: Site) -> jax.ShapeDtypeStruct:
        leaves = filled_leaves(self._like)
        own = [site.describe(leaves[i], self._specs[i]) for i in self._kinds[cut]]
        like = [jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype) for x in own]
        count, length = 1, wire.word_count(codec, like)
        if site.mesh:
            count = math.prod(site.mesh.shape[axis] for axis in cut)
            length += -length % (site.mesh.size // count if site.processes > 1 else 1)
        return jax.ShapeDtypeStruct((count, length), jnp.uint32)
