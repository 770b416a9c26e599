"""What layers share in dealing with padded sequences."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, Shape, as_real_array, get_array_module
from xpnn.backend.operations import Lookup, ScatterAdd
from xpnn.backend.ops import Ops
from xpnn.backend.padded import remembered_mask
from xpnn.backend.views import Value, as_matrix
from xpnn.tracing.tape import active, current
from xpnn_kernels.formulas import arithmetic
from xpnn_kernels.formulas import masks as formulas

_RUN = 64  # steps that one small product counts through

Layered = tuple[Value, Callable[[Value], Value]]
"""A layer's output, and the function that takes its gradient back."""


def mask_of(x: Array) -> Array:
    """Where the steps of these sequences count, as booleans of shape (n, length).

    It is for a layer or a loss of your own that sums or compares steps:

        counts = xpnn.mask_of(x)[:, :, None]
        return (x * counts).sum(axis=1) / counts.sum(axis=1)

    A mask comes from an `Embedding` with `padding`, or from `mask=`, and follows the data through a
    network. With none, every step counts.
    """
    if np.ndim(x) < 2:
        raise ValueError(f"sequences have the shape (n, length, width), not {np.shape(x)}")
    if active.get() is None:
        known = remembered_mask(x)
        return np.ones_like(x, bool, shape=np.shape(x)[:2]) if known is None else known.copy()
    from xpnn.tracing import array, masks

    return masks.asked_for(array.lift(x))


def require_mask_shape(shape: Shape, x_shape: Shape) -> None:
    if len(x_shape) != 3:
        raise ValueError(f"a mask is for sequences of shape (n, length, width), not {x_shape}")
    if shape != x_shape[:2]:
        raise ValueError(f"the mask must have shape (n, length), {x_shape[:2]}, not {shape}")


def checked_mask(mask: Any, x_shape: Shape) -> Array:
    """A user's, as (n, length, 1)."""
    mask = as_real_array(mask, "mask")
    require_mask_shape(mask.shape, x_shape)
    if ((mask != 0) & (mask != 1)).any():
        raise ValueError("a mask must be true or 1 where a step counts, and false or 0 elsewhere")
    return mask[:, :, None]


def finite_at_padding(x: Array, mask: Array) -> Array:
    """NaN is a natural filler, and a weight of zero would not cancel it."""
    xp = get_array_module(x)
    return xp.where((mask != 0) | xp.isfinite(x), x, 0) if x.ndim == 3 else x


def require_same_steps(mask: Value, output: Value) -> None:
    if mask is not None and output.shape[:2] != mask.shape[:2]:
        raise ValueError(
            "it changes the steps of padded sequences, so their mask no longer fits; write only "
            "its forward, and leave padding out with xpnn.mask_of(x)"
        )


def require_no_hidden_steps(ops: Ops, layers: Iterable[Any]) -> None:
    """No mask or state gets into or out of a layer that runs in Python. It holds these."""
    for layer in layers:
        lacks = layer.mixes_steps and (ops.mask is not None or ops.carried is not None)
        if lacks or (layer.takes_tokens and getattr(layer, "padding", None) is not None):
            raise ValueError(
                f"it runs in Python, so no mask or state can pass between {layer!r} and the rest "
                "of the network; give it only a forward, and one that can be traced"
            )


def zeroed(ops: Ops, x: Value, mask: Value | None) -> Value:
    """With zeros at its padded steps. Its gradient is found the same way."""
    return x if mask is None else ops.map(formulas.masked, ops.contiguous(x), per_row=[mask])


def _require_token_rows(shape: Shape) -> None:
    if len(shape) > 2:
        raise ValueError("with padding, the tokens must have the shape (n, length)")


def embedded(ops: Ops, tokens: Value, padding: int, looked_up: Layered) -> Layered:
    """An embedding's result, with zeros for the padding. Later layers get its mask."""
    _require_token_rows(tokens.shape)
    mask = ops.map(formulas.differs, tokens.reshape(1, -1), per_row=[ops.scalar(padding)])
    (y, backward), mask = looked_up, mask.reshape(*tokens.shape, 1)
    ops.mask = mask if tokens.ndim == 2 else None
    return zeroed(ops, y, mask), lambda error: backward(zeroed(ops, error, mask))


def embedded_in_trace(tokens: Any, padding: int, y: Any) -> Any:
    """The same in traced code."""
    from xpnn.tracing import masks

    _require_token_rows(tokens.shape)
    with current().in_library():
        mask = masks.as_mask(tokens != padding)
        y = np.where(mask, y, 0)
    return masks.attached(y, mask, is_zero=True) if tokens.ndim == 2 else y


def mean_over_steps(ops: Ops, x: Value, mask: Value) -> Layered:
    """Of those that count; zero if none does."""
    count, length, width = x.shape
    shares = ops.map(formulas.shares, mask.reshape(count, length))
    y = ops.batched_matmul(shares.reshape(count, 1, length), ops.contiguous(x))

    def backward(error: Value) -> Value:
        rows = ops.contiguous(error).reshape(count, 1, width)
        return ops.batched_matmul(shares.reshape(count, length, 1), rows)

    return y.reshape(count, width), backward


def running_counts(ops: Ops, mask: Value) -> Value:
    """How many steps count before each one, as (n, length): within its run, plus earlier runs."""
    count, length, _ = mask.shape
    runs = -(-length // _RUN)
    padded = ops.zeros((count, runs * _RUN))
    ops.copy(mask.reshape(count, length), padded[:, :length])
    rows = padded.reshape(count * runs, _RUN)
    may_round, ops.may_round = ops.may_round, False
    within = ops.matmul(rows, ops.constant(np.tri(_RUN, k=-1).T))
    totals = ops.matmul(rows, ops.constant(np.ones((_RUN, 1)))).reshape(count, runs)
    earlier = ops.matmul(totals, ops.constant(np.tri(runs, k=-1).T))
    ops.may_round = may_round
    counts = ops.map(arithmetic.add, within, per_row=[earlier.reshape(-1, 1)])
    return counts.reshape(count, -1)[:, :length]


def positions(ops: Ops, count: int, length: int) -> Value:
    """Each step's place in its sequence, among those that count in this call and earlier ones."""
    if ops.mask is None:
        places = ops.constant(np.tile(np.arange(length), (count, 1)))
        totals = ops.scalar(length)
    else:
        places = running_counts(ops, ops.mask)
        totals = ops.map(formulas.row_sum, ops.mask.reshape(count, length))
    if ops.carried is None:
        return ops.contiguous(places)
    done = ops.carried.kept((count, 1))
    places = ops.map(arithmetic.add, places, per_row=[done])
    ops.map(arithmetic.add, done, per_row=[totals], out=[done])
    return places


def _in_all_rows(ops: Ops, places: Value, length: int) -> Value:
    """From places within rows of this length to a column of places in the whole batch."""
    if (total := places.shape[0] * length) > 2 << np.finfo(ops.dtype).nmant:
        raise ValueError(f"{ops.dtype} cannot number {total:,} steps; use smaller batches")
    starts = ops.constant(np.arange(0, total, length)[:, None])
    return ops.map(arithmetic.add, places, per_row=[starts]).reshape(-1, 1)


class Lineup:
    """Moves the steps that count to the front of their rows, and back."""

    def __init__(self, ops: Ops, mask: Value) -> None:
        self._ops, self._mask = ops, mask
        self._places = _in_all_rows(ops, running_counts(ops, mask), mask.shape[1])

    def left(self, x: Value) -> Value:
        ops, y = self._ops, self._ops.empty(x.shape)
        ops.emit(ScatterAdd(as_matrix(zeroed(ops, x, self._mask)), self._places, as_matrix(y)))
        return y

    def back(self, y: Value) -> Value:
        ops, x = self._ops, self._ops.empty(y.shape)
        ops.emit(Lookup(ops.rows(y), self._places, as_matrix(x)))
        return zeroed(ops, x, self._mask)


def copy_after_count(ops: Ops, x: Value, mask: Value, out: Value) -> None:
    """Fill `out` from each row of x, starting as many steps in as count in its mask."""
    counts = ops.map(formulas.row_sum, mask.reshape(*mask.shape[:2]))
    steps = ops.constant(np.tile(np.arange(out.shape[1]), (out.shape[0], 1)))
    places = _in_all_rows(ops, ops.map(arithmetic.add, steps, per_row=[counts]), x.shape[1])
    ops.emit(Lookup(as_matrix(x), places, as_matrix(out)))


def after_window(ops: Ops, mask: Value, lost: int, stride: int) -> Value:
    """The steps that each sequence would have by itself, after a window that shortens it.

    It loses `lost` steps, which may be negative, and then keeps every `stride`th.
    """
    count, length, _ = mask.shape
    rows = mask.reshape(count, length)
    if lost > 0:
        rows = ops.map(arithmetic.multiply, rows[:, :-lost], rows[:, lost:])
    elif lost < 0:
        wide = ops.zeros((count, length - 2 * lost))
        ops.copy(rows, wide[:, -lost:lost])
        shifts = (wide[:, start : start + length - lost] for start in range(1 - lost))
        rows = reduce(partial(ops.map, formulas.either), shifts)
    return ops.contiguous(rows[:, ::stride]).reshape(count, -1, 1)
