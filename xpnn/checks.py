"""Checks on settings. Each returns the value, or raises an error that names it."""

import math
from collections.abc import Mapping
from numbers import Integral, Real
from typing import TypeVar

T = TypeVar("T")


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


def named(kind: str, name: object, known: Mapping[str, T]) -> T:
    if not isinstance(name, str) or name not in known:
        raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(map(repr, known))}")
    return known[name]
