"""One copy of the parameters, for many threads."""

from jaxdist.base.trees import Tree
from jaxdist.lock_free.buffers import Buffers


class SharedParams:
    """The model that `ElasticAveraging` and `Hogwild` workers share, kept in float32 at least.

    Args:
        params: The initial parameters. They are copied.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxdist.host import SharedParams
        >>> SharedParams({"w": jnp.ones(2)}).snapshot()["w"].tolist()
        [1.0, 1.0]
    """

    def __init__(self, params: Tree) -> None:
        self._buffers = Buffers(params)

    def snapshot(self) -> Tree:
        """A copy, typed like the initial parameters, that never changes afterwards.

        It shows each elastic exchange whole or not at all. Hogwild writes do not wait for it.
        """
        return self._buffers.snapshot()
