"""What `accumulate` and `skip_nonfinite` share: an optimizer that steps only sometimes."""

import dataclasses
from typing import Any

import jax
import optax

from jaxdist import collectives, trees
from jaxdist.collectives import DEFAULT_AXIS
from jaxdist.sparse import rows
from jaxdist.state import axes_within, find_states
from jaxdist.trees import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper:
    tx: optax.GradientTransformationExtraArgs
    axes: tuple[str, ...]

    def init(self, params: Tree) -> Tree:
        raise NotImplementedError

    def update(self, updates: Tree, state: Any, params: Tree | None = None, **extra: Any) -> Any:
        raise NotImplementedError

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self.init, self.update)

    def axes_around(self, inner_state: Tree) -> tuple[str, ...]:
        """The wrapped optimizers' axes, which stand in for the default, and any named besides."""
        inherits = self.axes == (DEFAULT_AXIS,) and find_states(inner_state)
        return tuple(dict.fromkeys((*(() if inherits else self.axes), *axes_within(inner_state))))

    def step_if(
        self,
        predicate: Any,
        axes: tuple[str, ...],
        grads: Tree,
        inner_state: Tree,
        params: Tree | None,
        extra: dict[str, Any],
    ) -> tuple[Tree, Tree]:
        """Steps `tx`, or returns no update and its state untouched."""
        like = grads if params is None else params

        def step() -> tuple[Tree, Tree]:
            new = self.tx.update(grads, inner_state, params, **extra)
            return trees.keep_dtypes(new, (like, inner_state))

        def rest() -> tuple[Tree, Tree]:
            shapes = jax.eval_shape(step)[0] if rows.sparse_paths(grads) else like
            return rows.no_change(shapes, like), inner_state

        return collectives.branch(predicate, axes, step, rest)
