"""Cutting an optimizer's traced step into parts that can run, and be locked, separately."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from jaxdist.trees import Tree


class Slice(NamedTuple):
    """`run` maps the `inputs` of a step to its `outputs`, both as places among the flat leaves."""

    inputs: list[int]
    outputs: list[int]
    run: Callable[..., list[jax.Array]]


class TracedStep:
    """`step(carry, *args) -> carry`. Carried leaves have the same places as inputs and outputs."""

    def __init__(self, step: Callable[..., Tree], carry: Tree, *args: Tree) -> None:
        self._traced: Any = jax.make_jaxpr(step)(carry, *args)
        self.carried = len(jax.tree.leaves(carry))

    def slice(self, wanted: set[int]) -> Slice:
        """The part that advances `wanted`, along with every carried leaf that those depend on."""
        while True:
            jaxpr, used = dce_jaxpr(self._traced.jaxpr, [i in wanted for i in range(self.carried)])
            inputs = [i for i, is_used in enumerate(used) if is_used]
            if (needed := {i for i in inputs if i < self.carried}) <= wanted:
                return Slice(
                    inputs, sorted(wanted), jaxpr_as_fun(ClosedJaxpr(jaxpr, self._traced.consts))
                )
            wanted = wanted | needed
