"""`accumulate` and `skip_nonfinite` outside lockstep, where each worker runs its own."""

import dataclasses

import jax
import optax

from jaxdist.base import devices, finite, trees
from jaxdist.base.trees import Tree
from jaxdist.lockstep.wrapper import Wrapper


class Windows:
    """What one worker's gradients pass through. A wrapper that holds none only drops bad ones."""

    def __init__(self, wrappers: tuple[Wrapper, ...], params: Tree, device: jax.Device) -> None:
        nothing = optax.with_extra_args_support(optax.identity())
        alone = [dataclasses.replace(w, tx=nothing, axes=()) if w.every else None for w in wrappers]
        self._updates = [window and jax.jit(window.update) for window in alone]
        self.states = devices.to_device(
            [window and window.init(params) for window in alone], device
        )
        self.skipped = 0

    def feed(self, grads: Tree, start: int = 0) -> tuple[Tree] | tuple[()]:
        """The gradients to step on, if any come out."""
        for i, update in list(enumerate(self._updates))[start:]:
            if update:
                grads, self.states[i] = update(grads, self.states[i])
                if self.states[i].held:
                    return ()
            elif not finite.is_finite(grads):
                self.skipped += 1
                return ()
        return (grads,)

    def drain(self) -> tuple[Tree] | tuple[()]:
        """Closes the open windows early."""
        for i, state in enumerate(self.states):
            if state and state.held:
                total, held = jax.tree.map(jax.numpy.zeros_like, (state.total, state.held))
                self.states[i] = state._replace(total=total, held=held)
                if grads := self.feed(trees.divide(state.total, state.held), i + 1):
                    return grads
        return ()
