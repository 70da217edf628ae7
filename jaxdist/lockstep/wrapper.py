"""What `accumulate` and `skip_nonfinite` share: an optimizer that steps only sometimes."""

import dataclasses

import jax
import optax

from jaxdist.base import trees
from jaxdist.base.abstract import also_abstract
from jaxdist.base.branching import branch
from jaxdist.base.collectives import DEFAULT_AXIS
from jaxdist.base.trees import Flag, Tree
from jaxdist.lockstep import closing
from jaxdist.sparse import rows
from jaxdist.state import axes_within, find_states


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper:
    """Steps `tx` once for `every` gradients, or never if they are bad."""

    tx: optax.GradientTransformationExtraArgs
    axes: tuple[str, ...]
    every: int | None = None  # None if it holds no gradients

    def init(self, params: Tree) -> Tree:
        raise NotImplementedError

    def update(self, updates: Tree, state: Tree, params: Tree | None = None, **extra: Tree) -> Tree:
        raise NotImplementedError

    def close(self, state: Tree, params: Tree, extra: dict[str, Tree]) -> tuple[Tree, Tree]:
        update, inner = closing.close(self.tx, state.inner, params, extra)
        return update, state._replace(inner=inner)

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(also_abstract(self.init), self.update)

    def axes_around(self, inner_state: Tree) -> tuple[str, ...]:
        """The wrapped optimizers' axes, which stand in for the default, and any named besides."""
        inherits = self.axes == (DEFAULT_AXIS,) and find_states(inner_state)
        return tuple(dict.fromkeys((*(() if inherits else self.axes), *axes_within(inner_state))))

    def step_if(
        self,
        predicate: Flag,
        axes: tuple[str, ...],
        grads: Tree,
        inner_state: Tree,
        params: Tree | None,
        extra: dict[str, Tree],
    ) -> tuple[Tree, Tree]:
        """Steps `tx`, or returns no update and its state untouched."""
        like = grads if params is None else params

        def step() -> tuple[Tree, Tree]:
            new = self.tx.update(grads, inner_state, params, **extra)
            return trees.keep_dtypes(new, (like, inner_state))

        def rest() -> tuple[Tree, Tree]:
            shapes = jax.eval_shape(step)[0] if rows.sparse_paths(grads) else like
            return rows.no_change(shapes, like), inner_state

        return branch(predicate, axes, step, rest)
