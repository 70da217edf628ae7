"""Checks of user arguments, with errors that name the cause and the fix."""

import math
import numbers
from collections.abc import Sequence
from typing import TypeVar, cast

import jax
import optax

_T = TypeVar("_T")


def whole_number(name: str, value: object, *, minimum: int = 1) -> int:
    """Returns `value` as an int, if it is one and is at least `minimum`."""
    message = f"{name} must be a whole number, {minimum} or more, but got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        hint = isinstance(value, jax.Array) * "; with inject_hyperparams, list it in static_args"
        raise TypeError(f"{message} Pass a Python int{hint}.")
    if int(value) < minimum:
        raise ValueError(message)
    return int(value)


def number_between(
    name: str, value: object, low: float, high: float = math.inf, *, closed: str = ""
) -> float:
    """Returns `value` as a float in (low, high); `closed` holds "[" or "]" to admit an end."""
    left, right = "[" if "[" in closed else "(", "]" if "]" in closed else ")"
    message = f"{name} must be a number in {left}{low:g}, {high:g}{right}, but got {value!r}."
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(message)
    number = float(value)
    if not (low < number < high or (number, left) == (low, "[") or (number, right) == (high, "]")):
        raise ValueError(message)
    return number


def hyperparameter(
    name: str, value: object, low: float, high: float = math.inf, *, closed: str = ""
) -> float:
    """`number_between`, for one that `optax.inject_hyperparams` may make an array or trace."""
    if isinstance(value, jax.Array) and not value.shape:
        if isinstance(value, jax.core.Tracer):
            return cast(float, value)
        value = value.item()
    return number_between(name, value, low, high, closed=closed)


def instance(name: str, value: object, kind: type[_T]) -> _T:
    """Returns `value`, if it is a `kind`."""
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, but got {value!r}.")
    return value


def one_of(name: str, value: str, choices: Sequence[str]) -> str:
    """Returns `value`, if it is among `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}, but got {value!r}.")
    return value


def transformation(
    name: str, value: optax.GradientTransformation
) -> optax.GradientTransformationExtraArgs:
    """Returns `value` as an optax transformation that accepts extra arguments."""
    if not (hasattr(value, "init") and hasattr(value, "update")):
        raise TypeError(
            f"{name} must be an optax transformation, but got {value!r}. "
            "Pass one that is already built, such as optax.adam(1e-3)."
        )
    return optax.with_extra_args_support(value)
