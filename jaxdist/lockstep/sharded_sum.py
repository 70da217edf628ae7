"""The workers' sum of a model that is spread over devices, with each entry crossing once.

Leaves that are sharded over the same axes make one message a shard. The devices that hold copies of
such a shard relay it together.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdist.base import meshes, trees
from jaxdist.base.collectives import Group
from jaxdist.base.relay import Relay
from jaxdist.base.shards import Spread
from jaxdist.base.trees import Leaf, Tree
from jaxdist.codecs import bits, feedback, shards, summing
from jaxdist.codecs.feedback import Feedback, filled_leaves, with_filled_leaves
from jaxdist.codecs.low_rank import PowerSGD
from jaxdist.codecs.summing import AnyCodec
from jaxdist.sparse.merging import sum_over
from jaxdist.sparse.rows import is_deferred


class _Kind(NamedTuple):
    """The leaves at `places`: cut between the devices of `shards`, and sent over `link`."""

    places: list[int]
    shards: Group
    link: Group

    def of(self, per_leaf: Tree) -> list[Tree]:
        return [per_leaf[i] for i in self.places]


# Given a kind, its leaves' shards and what all devices hold, returns new ones of both.
_Body: TypeAlias = Callable[[_Kind, list[Tree], Tree], tuple[list[Tree], Tree]]


def total(
    codec: AnyCodec | None,
    tree: Tree,
    state: Tree,
    group: Group,
    spread: Spread,
    key: jax.Array,
) -> tuple[Tree, Tree]:
    """The sum of `tree` over `group`, and the codec's new `state`."""
    if not (spread.axes or spread.twins) or (spread.by_hand and isinstance(codec, PowerSGD)):
        return (
            summing.total(codec, tree, state, group, key)
            if codec
            else (sum_over(group, tree), state)
        )
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_deferred)
    paths = trees.paths(tree, is_deferred)
    specs = [
        P() if is_deferred(x) else spread.spec(path, x)
        for path, x in zip(paths, leaves, strict=True)
    ]

    def run(leaves: list[Leaf], state: Tree, key: jax.Array) -> tuple[list[Leaf], Tree]:
        if spread.twins:  # they should agree, but parts of messages that differ would be nonsense
            twins = Group(spread.twins)
            leaves = [
                x if is_deferred(x) else twins.sum(trees.widen(x)) / twins.size for x in leaves
            ]
        if codec is None:
            return _plain_sum(leaves, specs, group, spread), state
        filled = [spec for spec, leaf in zip(specs, leaves, strict=True) if jnp.size(leaf)]
        encoded = _low_rank_sum if isinstance(codec, PowerSGD) else _encoded_sum
        summed, state = encoded(codec, leaves, state, filled, group, spread, key)
        return jax.tree.leaves(summed), state

    typed = [P() if is_deferred(leaf) else meshes.typed_spec(leaf) for leaf in leaves]
    out_specs = typed, jax.tree.map(meshes.typed_spec, state)
    summed, state = meshes.on_auto_axes(run, leaves, state, key, out_specs=out_specs)
    return jax.tree.unflatten(structure, summed), state


def _plain_sum(leaves: list[Leaf], specs: list[P], group: Group, spread: Spread) -> list[Leaf]:
    def body(kind: _Kind, own: list[Leaf], _: None) -> tuple[list[Leaf], None]:
        return sum_over(kind.link, own), None

    return _by_kind(body, leaves, None, specs, group, spread)[0]


def _low_rank_sum(
    codec: Tree,
    leaves: list[Leaf],
    state: Feedback,
    specs: list[P],
    group: Group,
    spread: Spread,
    _: Tree,
) -> tuple[Tree, Feedback]:
    """The compiler shards the products. Only factors, and leaves that go whole, are summed."""
    whole = {
        x.shape: s
        for x, s, q in zip(filled_leaves(leaves), specs, state.codec, strict=True)
        if q is None
    }

    def add_up(tree: Tree) -> Tree:
        parts, structure = jax.tree.flatten(tree)
        summed = _plain_sum(parts, [whole.get(x.shape, P()) for x in parts], group, spread)
        return jax.tree.unflatten(structure, summed)

    def kept_apart(tree: Tree) -> Tree:
        shardings = [NamedSharding(meshes.traced_mesh(tree), spec) for spec in specs]
        return with_filled_leaves(
            tree, jax.lax.with_sharding_constraint(filled_leaves(tree), shardings)
        )

    summed, state = codec.total(leaves, state, add_up)
    if spread.axes:
        summed, state = kept_apart(summed), state._replace(residual=kept_apart(state.residual))
    return summed, state


def _encoded_sum(
    codec: Tree,
    leaves: list[Leaf],
    state: Feedback,
    specs: list[P],
    group: Group,
    spread: Spread,
    key: jax.Array,
) -> tuple[Tree, Feedback]:
    pairs = list(zip(filled_leaves(leaves), filled_leaves(state.residual), strict=True))
    if not spread.by_hand:
        specs = [
            s if shards.can_cut(codec, x.size, s, spread.mesh) else P()
            for s, (x, _) in zip(specs, pairs, strict=True)
        ]
    nothing_clipped = jax.tree.map(jnp.zeros_like, state.clipped_norm)

    def body(kind: _Kind, own: list[Tree], given: Tree) -> tuple[list[Tree], Tree]:
        (values, residuals), (states, clipped, key) = map(list, zip(*own, strict=True)), given
        key = jax.random.fold_in(key, kind.shards.index()) if kind.shards.names else key
        before = Feedback(residuals, tuple(kind.of(states)), clipped, {}, {})
        sums, after = summing.total(codec, values, before, kind.link, key)
        # A message that is flagged decodes to NaN throughout.
        small = (
            jnp.isnan(sums[0].ravel()[0]),
            after.clipped_norm,
            dict(zip(kind.places, after.codec, strict=True)),
        )
        pooled = kind.shards.pool(bits.to_words(small))
        return list(zip(sums, after.residual, strict=True)), jax.vmap(
            lambda words: bits.from_words(words, small)
        )(pooled)

    given = (state.codec, nothing_clipped, key)
    results, reports = _by_kind(body, pairs, given, specs, group, spread)
    flags, norms, states = zip(*reports, strict=True) if reports else ((), (), ())
    by_shard = [leaf for _, leaf in sorted(item for kind in states for item in kind.items())]
    sums = with_filled_leaves(state.residual, [summed for summed, _ in results])
    spoiled = jnp.array([flag.any() for flag in flags]).any()
    residuals = [residual for _, residual in results]
    return feedback.spoil(sums, spoiled), shards.merged(codec, state, residuals, by_shard, norms)


def _by_kind(
    body: _Body, per_leaf: list[Tree], given: Tree, specs: list[P], group: Group, spread: Spread
) -> tuple[list[Tree], list[Tree]]:
    """Runs `body` on each device for each kind of leaf, and counts what crossed in `group`."""
    cuts = [tuple(axis for axis in spread.axes if axis in meshes.axes_in(spec)) for spec in specs]
    mapped = () if spread.by_hand else spread.axes
    traffic: dict[tuple[str, ...], _Kind] = {}

    def on_device(per_leaf: list[Tree], given: Tree, indices: dict[str, jax.Array]) -> Tree:
        indices = {axis: index.reshape(()) for axis, index in indices.items()}
        results: dict[int, Tree] = {}
        reports = []
        for cut in dict.fromkeys(cuts):
            helpers = (*(axis for axis in spread.axes if axis not in cut), *spread.twins)
            link = Relay(group.names, helpers, indices) if helpers else Group(group.names, indices)
            places = [i for i, other in enumerate(cuts) if other == cut]
            traffic[cut] = kind = _Kind(places, Group(cut, indices), link)
            own, report = body(kind, kind.of(per_leaf), given)
            results.update(zip(places, own, strict=True))
            reports.append(report)
        return [results[i] for i in range(len(cuts))], reports

    bound = (*group.names, *spread.twins, *spread.axes[len(mapped) :])
    indices = {axis: jax.lax.axis_index(axis) for axis in bound}
    if not mapped:
        results = on_device(per_leaf, given, indices)
    else:
        places = dict.fromkeys(bound, P()) | {axis: P(axis) for axis in mapped}
        indices |= {axis: jnp.arange(spread.mesh.shape[axis], dtype=jnp.int32) for axis in mapped}
        results = jax.shard_map(
            on_device,
            mesh=meshes.traced_mesh(per_leaf),
            in_specs=(specs, P(), places),
            out_specs=(specs, P()),
            axis_names=frozenset(mapped),
            check_vma=False,
        )(per_leaf, given, indices)
    group.sent += sum(kind.link.sent * kind.shards.size for kind in traffic.values())
    group.received += sum(kind.link.received * kind.shards.size for kind in traffic.values())
    return results
