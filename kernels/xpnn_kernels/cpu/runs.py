"""Clearing, copying and adding up runs of contiguous elements."""

from typing import Any

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.machine import instruction
from xpnn_kernels.cpu.vectors import I64, Vectors


def run_clearer(dtype: np.dtype) -> Any:
    @instruction()
    def clear(builder: ir.IRBuilder, count: ir.Value, out: ir.Value) -> None:
        vectors = Vectors(builder, dtype)

        def store(col: ir.Value, mask: ir.Value | None) -> None:
            vectors.store(vectors.constant(0), vectors.offset(out, col, dtype.itemsize), mask)

        vectors.along_row(count, store)

    return clear


def run_mover(dtype: np.dtype, adds: bool) -> Any:
    """Copy contiguous elements, or add them to what is there."""

    @instruction()
    def move(builder: ir.IRBuilder, count: ir.Value, source: ir.Value, out: ir.Value) -> None:
        vectors = Vectors(builder, dtype)

        def piece(col: ir.Value, mask: ir.Value | None) -> None:
            here, there = (vectors.offset(start, col, dtype.itemsize) for start in (source, out))
            value = vectors.load(here, mask)
            vectors.store(
                builder.fadd(value, vectors.load(there, mask)) if adds else value, there, mask
            )

        vectors.along_row(count, piece)

    return move


def multiple_adder(dtype: np.dtype) -> Any:
    """Add contiguous elements, each times the number at `factor`, to what is there."""

    @instruction()
    def add_multiple(
        builder: ir.IRBuilder, count: ir.Value, factor: ir.Value, source: ir.Value, out: ir.Value
    ) -> None:
        vectors = Vectors(builder, dtype)
        times = vectors.broadcast(factor)

        def piece(col: ir.Value, mask: ir.Value | None) -> None:
            here, there = (vectors.offset(start, col, dtype.itemsize) for start in (source, out))
            total = vectors.multiply_add(times, vectors.load(here, mask), vectors.load(there, mask))
            vectors.store(total, there, mask)

        vectors.along_row(count, piece)

    return add_multiple


def run_carrier(dtype: np.dtype) -> Any:
    """Add partial sums to their float64 totals, and replace them by those totals, rounded."""

    @instruction()
    def carry(
        builder: ir.IRBuilder, count: ir.Value, sums: ir.Value, totals: ir.Value, earlier: ir.Value
    ) -> None:
        """`earlier` is 0 for the first partial sums, and the totals then start from zero."""
        vectors, is_first = Vectors(builder, dtype), builder.icmp_signed("==", earlier, I64(0))

        def piece(col: ir.Value, mask: ir.Value | None) -> None:
            here, there = vectors.offset(sums, col, dtype.itemsize), vectors.offset(totals, col, 8)
            total = vectors.carry(vectors.load(here, mask), there, is_first, mask)
            vectors.store(total, here, mask)

        vectors.along_row(count, piece)

    return carry
