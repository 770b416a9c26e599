"""Sums and maxima. Every one is made of three primitives, on the rows or columns of a matrix."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from xpnn.backend.arrays import Shape
from xpnn.tracing.array import Traced, emit, implements, lift, widest
from xpnn.tracing.elementwise import stop
from xpnn.tracing.rules import derivative
from xpnn.tracing.tape import current, refusal
from xpnn.tracing.views import along, broadcast_to, embedded, reshape, sliced, transpose

ROW_REDUCTIONS: dict[str, Callable[..., Any]] = {"row_sum": np.sum, "row_max": np.max}


def _along_rows(op: str, x: Traced) -> Traced:
    return x if x.shape[-1] == 1 else emit(op, [x], (*x.shape[:-1], 1))


@derivative("row_sum")
@derivative("column_sum")
def _(error: Traced, y: Traced, x: Traced) -> Any:
    return [broadcast_to(error, x.shape)]


@derivative("row_max")
def _(error: Traced, y: Traced, x: Traced) -> Any:
    is_largest = (x == y).astype(float)
    return [is_largest * (error / is_largest.sum(-1, keepdims=True))]  # a tie splits it evenly


def _axes(x: Traced, axis: Any) -> Shape:
    return tuple(sorted(normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim)))


def _reduced(x: Traced, axis: Any, keepdims: bool, reduce: Callable[..., Traced]) -> Traced:
    """`reduce` is given the axes that are to go and those that stay, with none of length one."""
    axes = _axes(x, axis)
    going = [a for a in axes if x.shape[a] > 1]
    staying = [a for a in range(x.ndim) if a not in going]
    sizes = [1 if a in axes else size for a, size in enumerate(x.shape)]
    shape = sizes if keepdims else [size for a, size in enumerate(sizes) if a not in axes]
    return reshape(reduce(x, going, staying) if going else x, shape).copy()


def _as_rows(op: str, x: Traced, going: list[int], staying: list[int]) -> Traced:
    moved = transpose(x, [*staying, *going])
    return _along_rows(op, reshape(moved, (*moved.shape[: len(staying)], -1)))


def _sum(x: Traced, going: list[int], staying: list[int]) -> Traced:
    """The last axis is summed where it lies. Any other goes first, which moves whole rows."""
    if going[-1] == x.ndim - 1:
        if going == list(range(going[0], x.ndim)) and going[0]:
            return _as_rows("row_sum", x, going, staying)
        x, going, staying = _along_rows("row_sum", x), going[:-1], [*staying, going[-1]]
    if not going:
        return x
    matrix = reshape(transpose(x, [*going, *staying]), (math.prod(x.shape[a] for a in going), -1))
    return emit("column_sum", [matrix], (1, matrix.shape[1]))


@implements(np.sum)
def total(x: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    x = lift(x) if dtype is None else lift(x).astype(dtype)
    return _reduced(x.astype(int) if x.kind == "b" else x, axis, keepdims, _sum)


@implements(np.max, np.amax)
def largest(x: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _reduced(x, axis, keepdims, lambda *parts: _as_rows("row_max", *parts))


@implements(np.min, np.amin)
def smallest(x: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return -largest(-x, axis, keepdims=keepdims)


def _count(x: Traced, axis: Any) -> int:
    return math.prod(x.shape[a] for a in _axes(x, axis))


@implements(np.mean)
def mean(x: Traced, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    return total(x, axis, float, keepdims=keepdims) / _count(x, axis)


@implements(np.var)
def variance(x: Traced, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Traced:
    centred, count = x - mean(x, axis, keepdims=True), _count(x, axis) - ddof
    return total(centred * centred, axis, keepdims=keepdims) * (1 / count if count else math.inf)


def _root(square: Any) -> Any:
    """With a slope of zero at zero, as PyTorch's deviation and norm have."""
    with current().in_library():
        return np.where(square == 0, 0, np.sqrt(np.where(square == 0, 1, square)))


@implements(np.std)
def deviation(x: Traced, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Traced:
    return _root(variance(x, axis, ddof=ddof, keepdims=keepdims))


@implements(np.linalg.norm)
def norm(x: Traced, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Traced:
    if ord is not None and (ord != 2 or len(_axes(x, axis)) != 1):
        raise refusal(f"a norm of order {ord!r} cannot be traced", "write it with abs, sum or max")
    return _root(total(x * x, axis, float, keepdims=keepdims))


@implements(np.any)
def some(x: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return largest(x.astype(bool), axis, keepdims=keepdims)


@implements(np.all)
def every(x: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return ~some(np.logical_not(x), axis, keepdims=keepdims)


def _line(x: Traced, axis: int | None) -> tuple[Traced, int]:
    """With no axis, NumPy takes all the elements as one."""
    return (reshape(x, -1), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


@implements(np.argmax)
def argmax(x: Traced, axis: int | None = None, *, keepdims: bool = False) -> Traced:
    line, along_axis = _line(stop(x), axis)
    count = line.shape[along_axis]
    places = np.arange(count).reshape(-1, *[1] * (line.ndim - 1 - along_axis))
    is_first = (line == largest(line, along_axis, keepdims=True)) | np.isnan(line)
    found = smallest(np.where(is_first, places, count), along_axis, keepdims=keepdims)
    return reshape(found, [1] * x.ndim) if keepdims and axis is None else found


@implements(np.argmin)
def argmin(x: Traced, axis: int | None = None, *, keepdims: bool = False) -> Traced:
    return argmax(-x, axis, keepdims=keepdims)


@implements(np.cumsum)
def cumsum(x: Traced, axis: int | None = None) -> Traced:
    """Each round adds the sums from twice as far back."""
    x, axis = _line(x.astype(float if widest("i", x.kind) == "f" else int), axis)
    count, back = x.shape[axis], 1
    while back < count:
        earlier = sliced(x, along(x.shape, axis, 0, count - back))
        x, back = x + embedded(earlier, along(x.shape, axis, back, count), x.shape), 2 * back
    return x
