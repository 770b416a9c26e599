"""The array operations that learning rules are written in.

`w` is one row of weights, or a matrix of such rows; a `number` is then one number, or one a row.
`cpu/learning.py` gives each function a compiled form that allocates nothing.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

Array: TypeAlias = Any


def each(array: Array) -> Iterable[Any]:
    """Indexes every row: all at once in array code, and one by one in compiled code."""
    return (slice(None),)


def dot(w: Array, x: Array) -> Array:
    return w @ x


def assign(w: Array, number: Array, x: Array) -> None:
    w[...] = _per_row(number) * x


def add_scaled(w: Array, number: Array, x: Array) -> None:
    w += _per_row(number) * x


def move_toward(w: Array, shares: Array, number: Array) -> None:
    w += shares * (_per_row(number) - w)


def add_squared_gaps(totals: Array, w: Array, number: Array) -> None:
    totals += ((w - _per_row(number)) ** 2).sum(axis=0)


def argmin(values: Array) -> Array:
    return values.argmin()


def look_ahead(samples: Array, order: Array, step: int) -> None:
    """Compiled code starts to fetch a sample that it will need a few steps on."""


def _per_row(number: Array) -> Array:
    return number[:, None] if getattr(number, "ndim", 0) else number
