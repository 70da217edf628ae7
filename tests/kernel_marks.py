"""Importing this starts JAX's backend, so programs that start jax.distributed must not."""

import os

import pytest

from jaxdist.kernel import library

native = pytest.mark.skipif(
    bool(library.obstacle()) and not os.environ.get("JAXDIST_REQUIRE_KERNEL"), reason="no kernel"
)
