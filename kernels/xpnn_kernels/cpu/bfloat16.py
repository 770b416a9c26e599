"""bfloat16 dot products, for processors with AVX512-BF16.

The instruction multiplies pairs: each 32-bit lane holds two neighbours along the depth. Packing
rounds and pairs the operands, and from there a pair is handled just as a float32 is.
"""

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.machine import instruction
from xpnn_kernels.cpu.vectors import I64, Vectors, call

FLOAT32 = np.dtype(np.float32)


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bfloat)

    def __hash__(self) -> int:
        return hash(_Bfloat)


_HALVES = ir.VectorType(_Bfloat(), 32)


def multiply_add(vectors: Vectors, a: ir.Value, b: ir.Value, total: ir.Value) -> ir.Value:
    builder = vectors.builder
    pairs = (builder.bitcast(value, _HALVES) for value in (a, b))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *pairs)


def _rounded(vectors: Vectors, low: ir.Value, high: ir.Value) -> ir.Value:
    builder = vectors.builder
    halves = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, high, low)
    return builder.bitcast(halves, ir.VectorType(ir.IntType(16), 32))


def load_pairs(vectors: Vectors, address: ir.Value, count: ir.Value) -> ir.Value:
    """Up to two vectors of contiguous floats, as one vector of pairs."""
    builder = vectors.builder
    low = vectors.load(address, vectors.first(count))
    rest = vectors.first(builder.sub(count, I64(vectors.lanes)))
    high = vectors.load(builder.add(address, I64(vectors.bytes)), rest)
    return builder.bitcast(_rounded(vectors, low, high), vectors.type())


@instruction()
def pair_rows(
    builder: ir.IRBuilder,
    rows: ir.Value,
    cols: ir.Value,
    source: ir.Value,
    source_stride: ir.Value,
    panel: ir.Value,
    panel_stride: ir.Value,
) -> None:
    """As `copy_panel`, with each two rows zipped into one. An odd last row is paired with zeros."""
    vectors = Vectors(builder, FLOAT32)
    zipped = [lane // 2 + lane % 2 * vectors.lanes for lane in range(2 * vectors.lanes)]
    with vectors.loop(builder.udiv(builder.add(rows, I64(1)), I64(2))) as index:
        has_second = builder.icmp_signed("<", vectors.offset(I64(1), index, 2), rows)
        first = vectors.offset(source, builder.mul(index, I64(2)), source_stride)
        second = builder.select(has_second, builder.add(first, source_stride), first)
        there = vectors.offset(panel, index, panel_stride)

        def copy(col: ir.Value, mask: ir.Value | None) -> None:
            low, high = (vectors.load(vectors.offset(row, col, 4), mask) for row in (first, second))
            halves = _rounded(vectors, low, builder.select(has_second, high, vectors.constant(0)))
            vectors.store(vectors.shuffle(halves, halves, zipped), vectors.offset(there, col, 4))

        vectors.along_row(cols, copy)


@instruction()
def pair_columns(
    builder: ir.IRBuilder,
    rows: ir.Value,
    cols: ir.Value,
    source: ir.Value,
    source_stride: ir.Value,
    panel: ir.Value,
    panel_stride: ir.Value,
) -> None:
    """As `copy_panel`, with each two neighbours along a row made a pair."""
    vectors = Vectors(builder, FLOAT32)
    span = 2 * vectors.lanes
    with vectors.loop(rows) as row:
        here, there = (
            vectors.offset(source, row, source_stride),
            vectors.offset(panel, row, panel_stride),
        )
        with vectors.loop(builder.udiv(builder.add(cols, I64(span - 1)), I64(span))) as index:
            pairs = load_pairs(
                vectors, vectors.offset(here, index, 4 * span), vectors.offset(cols, index, -span)
            )
            vectors.store(pairs, vectors.offset(there, index, vectors.bytes))
