"""Carrying JAX's scoped settings, which belong to one thread, to another thread or process."""

import contextlib
from collections.abc import Iterator
from typing import TypeAlias

import jax

Settings: TypeAlias = dict[str, object]

# Each of JAX's `with jax.setting(value)`, by its name in jax.config. Workers have their own device.
_SCOPES = {
    scope.name: scope
    for scope in vars(jax).values()
    if isinstance(scope, type(jax.enable_x64)) and scope is not jax.default_device
} | {"jax_disable_jit": jax.disable_jit}


def current() -> Settings:
    return {name: value for name, value in jax.config.values.items() if name in _SCOPES}


@contextlib.contextmanager
def applied(settings: Settings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in settings.items() - current().items():
            stack.enter_context(_SCOPES[name](value))  # type: ignore[arg-type]
        yield
