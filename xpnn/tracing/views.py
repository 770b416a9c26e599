"""Primitives that only rearrange values, and the NumPy functions that are made of them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from xpnn.backend.arrays import Shape
from xpnn.tracing.array import FUNCTIONS, Traced, blank, emit, implements, lift, widest
from xpnn.tracing.rules import derivative, setting
from xpnn.tracing.tape import current, refusal

Window = tuple[tuple[int, int, int], ...]
"""The start, stop and step along each axis."""


def _behind(x: Traced, op: str) -> Traced:
    """What `x` is a view of, if it was made by `op`. Two such views in a row can be one."""
    return Traced(x.node.args[0], x) if x.node.op == op else x


@implements(np.reshape)
def reshape(x: Any, shape: Any, order: str = "C") -> Traced:
    if order != "C":
        raise refusal(f"order={order!r} cannot be traced", "transpose first")
    x = _behind(lift(x), "reshape")
    shape = blank(x.shape).reshape(shape).shape
    return Traced(x.node, x) if shape == x.shape else emit("reshape", [x], shape, is_view=True)


@derivative("reshape")
def _(error: Traced, y: Traced, x: Traced) -> Any:
    return [error.reshape(x.shape)]


@implements(np.transpose)
def transpose(x: Any, axes: Any = None) -> Traced:
    x = lift(x)
    blank(x.shape).transpose(axes)
    order = tuple(range(x.ndim))[::-1] if axes is None else normalize_axis_tuple(axes, x.ndim)
    if x.node.op == "transpose":
        x, order = _behind(x, "transpose"), tuple(setting(x)[axis] for axis in order)
    shape, moved = [x.shape[axis] for axis in order], [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return emit("transpose", [x], tuple(shape), setting=order, is_view=True)


@derivative("transpose")
def _(error: Traced, y: Traced, x: Traced) -> Any:
    return [error.transpose(np.argsort(setting(y)).tolist())]


@implements(np.broadcast_to)
def broadcast_to(x: Any, shape: Any) -> Traced:
    shape = np.broadcast_to(blank(lift(x).shape), shape).shape
    x = _behind(lift(x), "broadcast")
    if np.prod(shape) == x.size:
        return reshape(x, shape)
    return emit("broadcast", [x], shape, is_view=True)


@derivative("broadcast")
def _(error: Traced, y: Traced, x: Traced) -> Any:
    return [error]


def _sizes(window: Window) -> Shape:
    return tuple(len(range(*span)) for span in window)


def sliced(x: Traced, window: Window) -> Traced:
    if _sizes(window) == x.shape:
        return Traced(x.node, x)
    return emit("slice", [x], _sizes(window), setting=window, is_view=True)


def embedded(x: Traced, window: Window, shape: Shape) -> Traced:
    """Zeros of that shape, with `x` in the window."""
    return Traced(x.node) if shape == x.shape else emit("embed", [x], shape, setting=window)


@derivative("slice")
def _(error: Traced, y: Traced, x: Traced) -> Any:
    return [embedded(error, setting(y), x.shape)]


@derivative("embed")
def _(error: Traced, y: Traced, x: Traced) -> Any:
    return [sliced(error, setting(y))]


def along(shape: Shape, axis: int, start: int, stop: int) -> Window:
    """The window that is whole but for one axis."""
    return tuple((start, stop, 1) if a == axis else (0, size, 1) for a, size in enumerate(shape))


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Traced:
    parts = [lift(array) if axis is not None else ravel(array) for array in arrays]
    axis = normalize_axis_index(axis or 0, parts[0].ndim)
    # NumPy checks the other axes, on arrays that have none of this one.
    np.concatenate([blank((*p.shape[:axis], 0, *p.shape[axis + 1 :])) for p in parts], axis)
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return emit("concatenate", parts, tuple(shape), widest(*(p.kind for p in parts)), axis)


@derivative("concatenate")
def _(error: Traced, y: Traced, *parts: Traced) -> Any:
    cuts = accumulate((part.shape[setting(y)] for part in parts), initial=0)
    return [sliced(error, along(y.shape, setting(y), *span)) for span in pairwise(cuts)]


@implements(np.ravel)
def ravel(x: Any) -> Traced:
    return reshape(x, -1)


@implements(np.copy, np.ascontiguousarray)
def copy(x: Traced) -> Traced:
    return Traced(x.node)


def _reshaping(function: Any) -> None:
    """For a function that only adds or drops axes of length one."""
    FUNCTIONS[function] = lambda x, *args, **options: reshape(
        x, function(blank(x.shape), *args, **options).shape
    )


def _transposing(function: Any) -> None:
    """Each axis of a blank is given another length, by which it is known afterwards."""

    def moved(x: Traced, *args: Any, **options: Any) -> Traced:
        lengths = function(blank(tuple(range(x.ndim))), *args, **options).shape
        return transpose(x, lengths)

    FUNCTIONS[function] = moved


def _measuring(function: Any) -> None:
    FUNCTIONS[function] = lambda x, *args, **options: function(blank(x.shape), *args, **options)


_function: Any
for _function in (np.expand_dims, np.squeeze, np.atleast_1d, np.atleast_2d):
    _reshaping(_function)
for _function in (np.swapaxes, np.moveaxis, np.matrix_transpose):
    _transposing(_function)
for _function in (np.shape, np.ndim, np.size):
    _measuring(_function)


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0) -> Traced:
    parts = list(map(lift, arrays))
    if len({part.shape for part in parts}) > 1:
        raise ValueError("all input arrays must have the same shape")
    return concatenate([np.expand_dims(part, axis) for part in parts], axis)


@implements(np.hstack)
def hstack(arrays: Sequence[Any]) -> Traced:
    parts: list[Any] = [np.atleast_1d(lift(array)) for array in arrays]
    return concatenate(parts, int(parts[0].ndim > 1))


@implements(np.vstack)
def vstack(arrays: Sequence[Any]) -> Traced:
    return concatenate([np.atleast_2d(lift(array)) for array in arrays])


@implements(np.column_stack)
def column_stack(arrays: Sequence[Any]) -> Traced:
    parts = map(lift, arrays)
    return concatenate([part if part.ndim > 1 else part.reshape(-1, 1) for part in parts], 1)


def _splitting(function: Any) -> None:
    def split(x: Traced, indices_or_sections: Any, axis: int = 0) -> list[Traced]:
        axis = normalize_axis_index(axis, x.ndim)
        pieces = function(np.arange(x.shape[axis]), indices_or_sections)
        starts = [int(piece[0]) if len(piece) else 0 for piece in pieces]
        spans = zip(starts, map(len, pieces), strict=True)
        return [sliced(x, along(x.shape, axis, start, start + size)) for start, size in spans]

    FUNCTIONS[function] = split


_splitting(np.split)
_splitting(np.array_split)


@implements(np.tile)
def tile(x: Traced, reps: Any) -> Traced:
    counts = np.atleast_1d(reps).tolist()
    sizes = [1] * (len(counts) - x.ndim) + list(x.shape)
    pairs = list(zip([1] * (len(sizes) - len(counts)) + counts, sizes, strict=True))
    spaced = reshape(x, [length for size in sizes for length in (1, size)])
    copies = broadcast_to(spaced, [length for pair in pairs for length in pair])
    return copy(reshape(copies, [count * size for count, size in pairs]))


@implements(np.full_like)
def full_like(x: Any, fill_value: Any, dtype: Any = None, shape: Any = None) -> Traced:
    x = lift(x)
    value = lift(fill_value).astype(x.dtype if dtype is None else dtype)
    return copy(broadcast_to(value, x.shape if shape is None else shape))


def _filling(function: Any, value: int) -> None:
    def filled(x: Traced, dtype: Any = None, shape: Any = None) -> Traced:
        with current().in_library():
            return full_like(x, value, dtype, shape)

    FUNCTIONS[function] = filled


_filling(np.zeros_like, 0)
_filling(np.ones_like, 1)
