"""The base of rules whose workers each run an optimizer of their own."""

import optax

from jaxdist import arguments
from jaxdist.rule import Context, Rule
from jaxdist.sparse.rows import explaining
from jaxdist.trees import Tree


class LocalOptimizerRule(Rule):
    """A `Rule` whose `step` is an optax optimizer, with its state kept by each worker."""

    def __init__(self, inner: optax.GradientTransformation) -> None:
        self.inner = arguments.transformation("inner", inner)

    def init_local(self, params: Tree) -> Tree:
        return self.inner.init(params)

    def step(self, local: Tree, params: Tree, grads: Tree, context: Context) -> tuple[Tree, Tree]:
        with explaining(grads):
            return self.inner.update(grads, local, params, **context.extra)
