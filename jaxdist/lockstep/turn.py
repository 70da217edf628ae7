"""One fragment's part in a step of a periodic rule: nothing, an exchange, or a move that lands."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxdist import exchange
from jaxdist.base import trees
from jaxdist.base.branching import branch
from jaxdist.base.shards import Spread
from jaxdist.base.trees import Flag, Tree
from jaxdist.fragments import Fragments
from jaxdist.lockstep import starting
from jaxdist.lockstep.meeting import Method, Part, meet
from jaxdist.rule import Context
from jaxdist.sparse import rows


class Turn(NamedTuple):
    method: Method
    spread: Spread
    axes: tuple[str, ...]
    fragments: Fragments
    fragment: int
    context: Context

    def take(
        self, whole: Part, step: Tree, params: Tree, plan: tuple[Flag, Flag, Flag], first: Flag
    ) -> Part:
        """`whole` has all leaves. `step` is the rule's own update, which its tables have taken."""
        fragments, j, rule = self.fragments, self.fragment, self.method.rule
        due, early, flush = plan
        # Only the fragment's rows pass through the branch, which copies whatever it returns.
        idle = _map_trees(lambda tree: fragments.part(tree, j), whole)
        lands = bool(rule.overlap) and rule.due(self.context.step - rule.overlap, j) | flush

        def busy() -> Part:
            steps = fragments.part(rows.densify(step, params), j)
            start, update = rows.unsettle(idle.update, steps, fragments.part(params, j))
            part = idle._replace(update=trees.widen(update))
            if first is not False:
                part = self._recentered_if(first, part, start)
            if rule.overlap:
                part = self._overlapped(part, start, lands, due | early, early, flush)
            elif first is False:
                part = self._exchanged(part, start, early)
            else:
                part = self._if(due | early, lambda: self._exchanged(part, start, early), part)
            update = rows.settle(part.update, start, like=idle.update)
            return trees.keep_dtypes(part._replace(update=update), idle)

        part = branch(due | early | lands | first, self.axes, busy, lambda: idle)
        return _map_trees(lambda new, old: fragments.paste(old, new, j), part, whole)

    def _if(self, predicate: Flag, change: Callable[[], Part], part: Part) -> Part:
        return branch(predicate, self.axes, lambda: trees.keep_dtypes(change(), part), lambda: part)

    def _recentered_if(self, first: Flag, part: Part, start: Tree) -> Part:
        def recentered() -> Part:
            center, lost = starting.recentered(part.center, start, self.method.axes)
            return part._replace(center=center, lost=part.lost | lost)

        return self._if(first, recentered, part)

    def _exchanged(self, part: Part, params: Tree, early: Flag) -> Part:
        update = part.update
        if early is not False:
            # An early exchange comes after the step, so that the step's work is in it.
            taken = _only_if(early, update)
            params, update = optax.apply_updates(params, taken), trees.subtract(update, taken)
        part = part._replace(update=update)
        contribution, change, part = meet(
            self.method, self.spread, part, params, self.context, early
        )
        center = optax.apply_updates(part.center, change)
        update = exchange.adopt(
            self.method.rule, params, update, contribution, center, self.context
        )
        return part._replace(
            update=update if early is False else optax.tree.add(update, taken), center=center
        )

    def _overlapped(
        self, part: Part, params: Tree, lands: Flag, sends: Flag, early: Flag, flush: Flag
    ) -> Part:
        """The move in flight comes first. A new exchange's waits, unless the run is closing."""
        landed = _only_if(lands, part.move)
        part = part._replace(
            update=optax.tree.add(part.update, landed), move=trees.subtract(part.move, landed)
        )

        def send() -> Part:
            new = self._exchanged(part, params, early)
            move = _only_if(jnp.logical_not(flush), trees.subtract(new.update, part.update))
            update = optax.tree.where(flush, new.update, part.update)
            return new._replace(update=update, move=move)

        return self._if(sends, send, part)


def _only_if(flag: Flag, tree: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.where(flag, x, 0), tree)


def _map_trees(fn: Callable[..., Tree], part: Part, *others: Part) -> Part:
    """Over the fields that are shaped like the parameters."""
    names = ("update", "center", "move")[: 2 if part.move is None else 3]
    return part._replace(
        **{name: fn(*(getattr(p, name) for p in (part, *others))) for name in names}
    )
