"""Checks on settings. Each returns the value, or raises an error that names it."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")
Checks: TypeAlias = Mapping[str, Callable[[str, Any], object]]
"""For each setting, a check that takes its name and its value."""


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def between(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    if not (math.isfinite(number := _number(name, value)) and least <= number <= most):
        raise ValueError(f"{name} must be a finite number from {least} to {most}, not {value!r}")
    return number


def positive(name: str, value: object) -> float:
    if not 0 < (number := _number(name, value)) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, not {value!r}")
    return number


def not_negative(name: str, value: object) -> float:
    if not 0 <= (number := _number(name, value)) < math.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, not {value!r}")
    return number


def fraction(name: str, value: object) -> float:
    if not 0 <= (number := _number(name, value)) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, not {value!r}")
    return number


def switch(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def unless(word: str | None, check: Callable[[str, Any], object]) -> Callable[[str, Any], object]:
    """A check that lets this one value by."""

    def checked(name: str, value: object) -> object:
        is_word = isinstance(value, str | None) and value == word
        return value if is_word else check(f"{name}, unless it is {word!r},", value)

    return checked


def attributes(owner: object, checks: Checks) -> None:
    for name, check in checks.items():
        check(name, getattr(owner, name))


def is_built_in(owner: object) -> bool:
    """Whether its class is xpnn's own, and not a user's subclass."""
    return type(owner).__module__.startswith("xpnn.")


def require_setting(owner: object, name: str, settings: Sequence[str]) -> None:
    """Refuse to set an attribute that nothing would read, as a misspelt one is."""
    if name not in settings:
        raise AttributeError(
            f"{type(owner).__name__} has no setting {name!r}; it has {', '.join(settings)}"
        )


def named(kind: str, name: object, known: Mapping[str, T]) -> T:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(map(repr, known))}")
    return known[name]
