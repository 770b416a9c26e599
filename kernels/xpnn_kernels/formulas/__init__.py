"""Every scalar formula, written once as plain NumPy.

Called on NumPy or CuPy arrays, a formula is its own reference form. Called on `Expression`s, it
describes itself to the compiler. Reductions run along a row, with `axis=-1, keepdims=True`.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

Values: TypeAlias = Any
"""A NumPy array, a CuPy array or an `Expression`."""

Formula: TypeAlias = Callable[..., Any]


def as_tuple(results: Any) -> tuple[Values, ...]:
    """A formula returns its one result bare."""
    return results if isinstance(results, tuple) else (results,)
