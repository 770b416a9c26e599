"""Indexing. Slices are views; any other index picks rows of a matrix, as an embedding does."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from xpnn.tracing.array import Traced, blank, emit, implements, is_traced, lift
from xpnn.tracing.elementwise import stop
from xpnn.tracing.exactness import inputs_in_arithmetic
from xpnn.tracing.rules import derivative
from xpnn.tracing.tape import current, refusal, user_site
from xpnn.tracing.views import broadcast_to, embedded, reshape, sliced, transpose


def take_rows(table: Traced, rows: Traced) -> Traced:
    """`rows` are known to be in range."""
    if len(table) > (most := current().largest_whole):
        fault = f"an index can choose among {most:,} places in float32, not {len(table):,}"
        raise refusal(fault, "use dtype='float64'")
    picked = emit("take", [table, reshape(rows, (-1, 1))], (rows.size, table.shape[1]))
    return reshape(picked, (*rows.shape, table.shape[1]))


@derivative("take")
def _(error: Traced, y: Traced, table: Traced, rows: Traced) -> Any:
    return [emit("scatter", [error, rows], table.shape), None]


@derivative("scatter")
def _(error: Traced, y: Traced, values: Traced, rows: Traced) -> Any:
    return [emit("take", [error, rows], values.shape), None]


@implements("checked")
def checked(index: Traced, low: int, high: int, error: type[Exception], message: str) -> Traced:
    """Any step in which it is not whole and in that range raises the error."""
    index, tape = stop(index), current()
    for source in map(Traced, inputs_in_arithmetic(index.node)):
        fault = (
            f"{user_site()}: an index is worked out from an input of {tape.largest_whole:,} or "
            f"more, which {tape.dtype} cannot hold exactly; reduce such ids before they come to "
            "the network" + (", or use dtype='float64'" if tape.dtype == np.float32 else "")
        )
        rounded = (abs(stop(source)) >= tape.largest_whole).sum()
        index = emit("checked", [index, rounded], index.shape, index.kind, (ValueError, fault))
    is_valid = (index >= low) & (index < high)
    faults = ~(is_valid & (np.floor(index) == index) if index.kind == "f" else is_valid)
    return emit("checked", [index, faults.sum()], index.shape, "i", (error, message))


def _in_range(index: Any, axis: int, size: int) -> Any:
    """From 0 up."""
    bounds = f"out of bounds for axis {axis} with size {size}"
    if is_traced(index):
        message = f"{user_site()}: an index is {bounds}, or is not a whole number"
        index = checked(index, -size, size, IndexError, message)
        return np.where(index < 0, index + size, index)
    if index.dtype.kind not in "iu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    for value in index[(index < -size) | (index >= size)].flat:
        raise IndexError(f"index {value} is {bounds}")
    return index.astype(np.int64) % size


def _is_array(part: Any) -> bool:
    return is_traced(part) or type(part) is np.ndarray


def _parts(x: Traced, key: Any) -> list[Any]:
    """Each is None, a slice, a number, an array of numbers, or dots."""
    parts: list[Any] = []
    for part in key if type(key) is tuple else (key,):
        if isinstance(part, list | tuple | range):
            part = lift(part) if any(map(is_traced, part)) else np.asarray(part)
        if isinstance(part, bool | np.bool_) or (is_traced(part) and part.kind == "b"):
            raise refusal(
                "indexing by a mask that depends on the data gives no fixed shape",
                "use np.where(mask, x, 0), and divide by mask.sum() for a mean",
            )
        if type(part) is np.ndarray and part.dtype == bool:
            parts += (
                _Mask(places, size) for places, size in zip(part.nonzero(), part.shape, strict=True)
            )
        else:
            parts.append(part)
    used = sum(part is not None and part is not ... for part in parts)
    # NumPy refuses too many indices, or two sets of dots.
    blank(x.shape)[tuple(part if part is None or part is ... else slice(None) for part in parts)]
    if not any(part is ... for part in parts):
        parts.append(...)
    dots = next(place for place, part in enumerate(parts) if part is ...)
    return [*parts[: dots + 1], *[slice(None)] * (x.ndim - used), *parts[dots + 1 :]]


class _Mask:
    """One axis of a constant boolean index."""

    def __init__(self, places: np.ndarray, size: int) -> None:
        self.places, self.size = places, size

    def along(self, axis: int, size: int) -> np.ndarray:
        if size != self.size:
            raise IndexError(
                f"boolean index did not match indexed array along axis {axis}; size of axis is "
                f"{size} but size of corresponding boolean axis is {self.size}"
            )
        return self.places


@implements("getitem")
def getitem(x: Traced, key: Any) -> Traced:
    parts = _parts(x, key)
    has_arrays = any(_is_array(part) or type(part) is _Mask for part in parts)
    window: list[tuple[int, int, int]] = []
    shape, backward = [], []
    picks: dict[int, Any] = {}
    places = []  # in the key, of the parts that pick; beside an array, a number does too
    for place, part in enumerate(parts):
        if part is None or part is ...:
            shape += [1] * (part is None)
            continue
        axis = len(window)
        span = range(x.shape[axis])
        if type(part) is slice:
            span = span[part]
            backward += [len(shape)] * (span.step < 0)
            span = span[::-1] if span.step < 0 else span
        elif has_arrays:
            part = part.along(axis, len(span)) if type(part) is _Mask else part
            picks[len(shape)] = _in_range(
                part if _is_array(part) else np.asarray(part), axis, len(span)
            )
            places.append(place)
        else:
            start = int(_in_range(np.asarray(part), axis, len(span)))
            window.append((start, start + 1, 1))
            continue
        window.append((span.start, span.stop, span.step))
        shape.append(len(span))
    view = reshape(sliced(x, tuple(window)), shape)
    if backward:
        view = Traced(flip(view, backward).node, x)
    if not picks:
        return view
    return _picked(view, picks, is_together=places[-1] - places[0] == len(places) - 1)


def _picked(x: Traced, picks: dict[int, Any], is_together: bool = True) -> Traced:
    """The indices' axes stand where the picked ones did, or first if those were apart."""
    try:
        shape = np.broadcast_shapes(*(index.shape for index in picks.values()))
    except ValueError:
        shapes = " ".join(str(index.shape) for index in picks.values())
        raise IndexError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    rest = [axis for axis in range(x.ndim) if axis not in picks]
    rows: Any = None
    for axis, index in picks.items():
        rows = index if rows is None else rows * x.shape[axis] + index
    count = math.prod(x.shape[axis] for axis in picks)
    table = reshape(transpose(x, [*picks, *rest]), (count, -1))
    result = reshape(take_rows(table, lift(rows)), (*shape, *(x.shape[axis] for axis in rest)))
    first = min(picks) if is_together else 0
    return np.moveaxis(result, range(len(shape)), range(first, first + len(shape)))


@implements(np.take)
def take(x: Any, indices: Any, axis: int | None = None) -> Traced:
    x = reshape(x, -1) if axis is None else lift(x)
    axis = normalize_axis_index(axis or 0, x.ndim)
    index = indices if is_traced(indices) else np.asarray(indices)
    return _picked(x, {axis: _in_range(index, axis, x.shape[axis])})


@implements(np.take_along_axis)
def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Traced:
    x = reshape(x, -1) if axis is None else lift(x)
    if indices.ndim != x.ndim:
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    key = list(np.indices(x.shape, sparse=True))
    key[normalize_axis_index(axis or 0, x.ndim)] = indices
    return x[tuple(key)]


@implements(np.flip)
def flip(x: Traced, axis: Any = None) -> Traced:
    flipped = x
    for one in normalize_axis_tuple(range(x.ndim) if axis is None else axis, x.ndim):
        flipped = take(flipped, np.arange(x.shape[one])[::-1], one)
    return Traced(flipped.node, x)


@implements(np.roll)
def roll(x: Traced, shift: Any, axis: Any = None) -> Traced:
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, 0), x.shape)
    for steps, one in np.broadcast(shift, axis):
        x = take(x, np.roll(np.arange(x.shape[one]), steps), int(one))
    return x


@implements(np.repeat)
def repeat(x: Traced, repeats: Any, axis: int | None = None) -> Traced:
    x = reshape(x, -1) if axis is None else x
    axis = normalize_axis_index(axis or 0, x.ndim)
    if np.ndim(repeats):
        return take(x, np.repeat(np.arange(x.shape[axis]), repeats), axis)
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    copies = broadcast_to(reshape(x, (*before, 1, *after)), (*before, repeats, *after))
    return reshape(copies, (*before[:-1], -1, *after)).copy()


@implements(np.pad)
def pad(x: Traced, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Any:
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        for axis, width in enumerate(widths):
            x = take(x, np.pad(np.arange(x.shape[axis]), width, mode), axis) if any(width) else x
        return x.copy()
    if mode != "constant":
        raise refusal(f"padding by {mode!r} cannot be traced", "use np.concatenate")
    border = np.pad(np.zeros(x.shape, x.dtype), widths, constant_values=constant_values or 0)
    window = tuple((left, left + size, 1) for (left, _), size in zip(widths, x.shape, strict=True))
    padded = embedded(x, window, border.shape)
    return padded if constant_values is None else padded + border


@implements(np.diff)
def diff(x: Any, n: int = 1, axis: int = -1) -> Traced:
    before = (slice(None),) * normalize_axis_index(axis, x.ndim)
    for _ in range(n):
        x = (np.not_equal if x.kind == "b" else np.subtract)(x[*before, 1:], x[*before, :-1])
    return x


@implements(np.tril)
def lower_triangle(x: Any, k: int = 0) -> Any:
    return np.where(np.tri(x.shape[-2], x.shape[-1], k, bool), x, np.zeros_like(x))


@implements(np.triu)
def upper_triangle(x: Any, k: int = 0) -> Any:
    return np.where(np.tri(x.shape[-2], x.shape[-1], k - 1, bool), np.zeros_like(x), x)
