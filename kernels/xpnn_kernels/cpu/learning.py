"""Compiles the learning rules, by giving each word of their vocabulary a vector loop."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload
from numba.np.arrayobj import populate_array

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import FLUSH_SUBNORMALS, float_mode, prefetch, set_float_mode
from xpnn_kernels.cpu.records import CACHE_LINE
from xpnn_kernels.cpu.vectors import I32, I64, Vectors
from xpnn_kernels.learning import rules, vocabulary

_CHAINS = 4  # independent sums, to hide the latency of a multiply-add
_STEPS_AHEAD = 4
_BYTES_AHEAD = 1024  # the processor's own prefetcher takes over within a longer row


def rule(name: str, kinds: tuple[tuple[np.dtype, int], ...]) -> Callable[[int, int], None]:
    """The rule of that name, for arguments of these dtypes and ranks.

    The record has a word for each number, and for each array its address and then its shape.
    """
    compiled, arguments_at = helper(getattr(rules, name)), _argument_reader(kinds)

    def run(record: int, _: int) -> None:
        mode = float_mode()
        set_float_mode(mode | FLUSH_SUBNORMALS)
        compiled(*arguments_at(record))
        set_float_mode(mode)

    return run


def _argument_reader(kinds: tuple[tuple[np.dtype, int], ...]) -> Any:
    scalars = [(numba.from_dtype(dtype), rank) for dtype, rank in kinds]
    result = types.Tuple([types.Array(of, rank, "C") if rank else of for of, rank in scalars])

    def generate(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        words = builder.inttoptr(args[0], I64.as_pointer())
        count = sum(1 + rank for _, rank in kinds)
        read = (builder.load(builder.gep(words, [I64(place)])) for place in range(count))
        values = []
        for kind, (dtype, rank) in zip(result, kinds, strict=True):
            if not rank:
                values.append(builder.bitcast(next(read), ir.DoubleType()))
                continue
            array, size = context.make_array(kind)(context, builder), I64(dtype.itemsize)
            data = builder.inttoptr(next(read), array.data.type)
            shape, strides = [next(read) for _ in range(rank)], [size]
            for length in reversed(shape[1:]):
                strides.insert(0, builder.mul(strides[0], length))
            populate_array(array, data, shape, strides, size, None)
            values.append(array._getvalue())
        return context.make_tuple(builder, result, values)

    return intrinsic(lambda _, record: (result(types.int64), generate))


class _Operands:
    """An intrinsic's arguments: a vector, then vectors like it, or numbers that fill every lane."""

    def __init__(self, context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        self.vectors = Vectors(builder, np.dtype(signature.args[0].dtype.name))
        arrays = {
            place: context.make_array(kind)(context, builder, args[place])
            for place, kind in enumerate(signature.args)
            if isinstance(kind, types.Array)
        }
        self.length, self._args = builder.extract_value(arrays[0].shape, 0), args
        self._starts = {place: builder.ptrtoint(a.data, I64) for place, a in arrays.items()}

    def address(self, place: int, col: ir.Value) -> ir.Value:
        return self.vectors.offset(self._starts[place], col, self.vectors.dtype.itemsize)

    def load(self, col: ir.Value, mask: ir.Value | None) -> list[ir.Value]:
        return [
            self.vectors.load(self.address(place, col), mask)
            if place in self._starts
            else self.vectors.splat(arg)
            for place, arg in enumerate(self._args)
        ]


def _signature(result: Any, w: Any, *others: Any) -> Any:
    """Numbers are cast to w's dtype. Vectors must have it already."""
    return result(w, *[w if isinstance(other, types.Array) else w.dtype for other in others])


@intrinsic
def _dot(_: Any, w: Any, x: Any) -> Any:
    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        operands = _Operands(context, builder, signature, args)
        vectors = operands.vectors
        sums = [vectors.variable(vectors.constant(0)) for _ in range(_CHAINS)]

        def add(total: ir.Value, col: ir.Value, mask: ir.Value | None = None) -> None:
            a, b = operands.load(col, mask)
            builder.store(vectors.multiply_add(a, b, builder.load(total)), total)

        block = I64(_CHAINS * vectors.lanes)
        rest = builder.urem(operands.length, block)
        done = builder.sub(operands.length, rest)
        with builder.if_then(builder.icmp_signed(">", done, I64(0))):
            with vectors.loop(builder.udiv(done, block)) as index:
                for chain, total in enumerate(sums):
                    add(total, vectors.offset(I64(chain * vectors.lanes), index, block))
            for total in sums[1:]:
                builder.store(builder.fadd(builder.load(sums[0]), builder.load(total)), sums[0])
        vectors.along_row(rest, lambda col, mask: add(sums[0], builder.add(done, col), mask))
        lanes = vectors.across_lanes(builder.fadd, builder.load(sums[0]))
        return builder.extract_element(lanes, I32(0))

    return _signature(w.dtype, w, x), generate


def _updating(new_value: Callable[..., ir.Value]) -> Any:
    """Makes f(w, a, b), which sets each element of w to `new_value(vectors, w, a, b)`."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        operands = _Operands(context, builder, signature, args)
        vectors = operands.vectors

        def update(col: ir.Value, mask: ir.Value | None) -> None:
            value = new_value(vectors, *operands.load(col, mask))
            vectors.store(value, operands.address(0, col), mask)

        vectors.along_row(operands.length, update)

    return intrinsic(lambda _, w, a, b: (_signature(types.void, w, a, b), generate))


_assign = _updating(lambda vectors, w, number, x: vectors.builder.fmul(number, x))
_add_scaled = _updating(lambda vectors, w, number, x: vectors.multiply_add(number, x, w))


@_updating
def _move_toward(vectors: Vectors, w: ir.Value, share: ir.Value, goal: ir.Value) -> ir.Value:
    return vectors.multiply_add(share, vectors.builder.fsub(goal, w), w)


@_updating
def _add_squared_gaps(vectors: Vectors, total: ir.Value, w: ir.Value, x: ir.Value) -> ir.Value:
    gap = vectors.builder.fsub(w, x)
    return vectors.multiply_add(gap, gap, total)


def _word(function: Callable[..., Any]) -> None:
    """Have Numba compile this function in place of its namesake in the vocabulary."""
    options = {"error_model": "numpy", "_nrt": False, "forceinline": True}
    word = getattr(vocabulary, function.__name__)
    overload(word, jit_options=options, strict=False)(lambda *_: function)


@_word
def each(array: Any) -> range:
    return range(len(array))


@_word
def dot(w: Any, x: Any) -> float:
    return _dot(w, x)


@_word
def assign(w: Any, number: float, x: Any) -> None:
    _assign(w, number, x)


@_word
def add_scaled(w: Any, number: float, x: Any) -> None:
    if number != 0:  # it is 0 for every sample that a perceptron gets right
        _add_scaled(w, number, x)


@_word
def move_toward(w: Any, shares: Any, number: float) -> None:
    _move_toward(w, shares, number)


@_word
def add_squared_gaps(totals: Any, w: Any, number: float) -> None:
    _add_squared_gaps(totals, w, number)


@_word
def argmin(values: Any) -> int:
    best, least = 0, values[0]
    for index in range(len(values)):
        if values[index] < least:
            best, least = index, values[index]
    return best


@_word
def look_ahead(samples: Any, order: Any, step: int) -> None:
    if step + _STEPS_AHEAD < len(order):
        start = np.int64(samples.ctypes.data) + order[step + _STEPS_AHEAD] * samples.strides[0]
        end = start + min(samples.strides[0], _BYTES_AHEAD)
        for line in range(start & -CACHE_LINE, end, CACHE_LINE):
            prefetch(line)
