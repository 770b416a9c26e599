"""The register-level pieces of a product that skips its left matrix's zeros.

A ReLU leaves about half of its outputs and errors zero, and so are most pixels. Each row of a gets
a bit for each element. A row of the result is then a sum over the set bits, of rows of b that stay
in the first-level cache. Every term costs a load, so it is a quarter dearer than in a dense tile.
The order of the terms is the same, so for a finite b the result is too.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from xpnn_kernels.cpu.compiler import helper, large_helper
from xpnn_kernels.cpu.machine import instruction, read_integer, write_integer
from xpnn_kernels.cpu.records import BLOCK_ROWS, MASK_BITS, MOST_SKIPPING_VECTORS
from xpnn_kernels.cpu.tiles import Rows, vector_count
from xpnn_kernels.cpu.vectors import I1, I64, Vectors, call

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_HALF = MASK_BITS // 2

Strided = tuple[int, int, int]
"""A matrix's address, the table of its rows' offsets, and the stride along a row."""


def _lowest_bit(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return call(builder, "llvm.cttz.i64", I64, bits, I1(1))


@instruction(types.int64)
def bit_count(builder: ir.IRBuilder, bits: ir.Value) -> ir.Value:
    return builder.ctpop(bits)


def _is_nonzero(vectors: Vectors, address: ir.Value, mask: ir.Value | None) -> ir.Value:
    """NaN is not zero."""
    return vectors.builder.fcmp_unordered("!=", vectors.load(address, mask), vectors.constant(0))


def bit_reader(dtype: np.dtype) -> Any:
    @instruction(types.int64)
    def nonzero_bits(builder: ir.IRBuilder, start: ir.Value, count: ir.Value) -> ir.Value:
        """A bit for each of the first 64 of `count` contiguous elements."""
        vectors = Vectors(builder, dtype)
        result = vectors.variable(I64(0))

        def emit(is_whole: bool) -> None:
            bits = I64(0)
            for first in range(0, MASK_BITS, vectors.lanes):
                mask = None if is_whole else vectors.first(builder.sub(count, I64(first)))
                flags = _is_nonzero(vectors, vectors.offset(start, first, dtype.itemsize), mask)
                packed = builder.zext(builder.bitcast(flags, ir.IntType(vectors.lanes)), I64)
                bits = builder.or_(bits, builder.shl(packed, I64(first)))
            builder.store(bits, result)

        with builder.if_else(builder.icmp_signed(">=", count, I64(MASK_BITS))) as (whole, ragged):
            with whole:
                emit(True)
            with ragged:
                emit(False)
        return builder.load(result)

    return nonzero_bits


def skip_checker(dtype: np.dtype) -> Any:
    """Makes a function that says whether a `MATMUL` may skip a's zeros.

    It may not if b holds NaN or infinity, whose product with zero is NaN.
    """
    size = dtype.itemsize

    @instruction(types.boolean)
    def are_finite(
        builder: ir.IRBuilder, lines: ir.Value, length: ir.Value, start: ir.Value, stride: ir.Value
    ) -> ir.Value:
        # As integers without their signs, NaN and infinity are the largest.
        vectors, bits = Vectors(builder, dtype), np.dtype(f"uint{8 * size}")
        largest = vectors.variable(vectors.constant(0, bits))
        with vectors.loop(lines) as line:

            def look(col: ir.Value, mask: ir.Value | None) -> None:
                address = vectors.offset(vectors.offset(start, line, stride), col, size)
                value = vectors.load(address, mask, bits)
                unsigned = builder.add(value, value)
                builder.store(vectors.intrinsic("umax", builder.load(largest), unsigned), largest)

            vectors.along_row(length, look)
        infinity = vectors.constant(2 * int(np.array(np.inf, dtype).view(bits)), bits)
        spoilt = builder.icmp_unsigned(">=", builder.load(largest), infinity)
        flags = ir.IntType(vectors.lanes)
        return builder.icmp_unsigned("==", builder.bitcast(spoilt, flags), flags(0))

    @helper
    def may_skip(args: Any, b: int) -> bool:
        """`b` is its address."""
        if args.trusts_b:
            return True
        lines, length, stride = args.depth, args.cols, args.b.row_stride
        if args.b.col_stride != size:
            lines, length, stride = args.cols, args.depth, args.b.col_stride
        if stride == length * size:
            lines, length = 1, lines * length
        return are_finite(lines, length, b, stride)

    return may_skip


def mask_maker(dtype: np.dtype) -> Any:
    """Makes a function that writes `BLOCK_ROWS` masks for each 64 columns of a block."""
    size, nonzero_bits = dtype.itemsize, bit_reader(dtype)

    @instruction()
    def bits_across(
        builder: ir.IRBuilder,
        rows: ir.Value,
        depth: ir.Value,
        a: ir.Value,
        stride: ir.Value,
        masks: ir.Value,
    ) -> None:
        """Where a's columns are contiguous, each lane gathers the bits of one row."""
        vectors = Vectors(builder, dtype)

        def piece(row: ir.Value, mask: ir.Value | None) -> None:
            whole = vectors.constant(0, _INT64)
            for first in (0, _HALF):
                left = builder.sub(depth, I64(first))
                count = builder.select(builder.icmp_signed("<", left, I64(_HALF)), left, I64(_HALF))
                bits, bit = (vectors.variable(vectors.constant(n, _INT32)) for n in (0, 1))
                corner = vectors.offset(vectors.offset(a, row, size), first, stride)
                with vectors.loop(count) as k:
                    flags = _is_nonzero(vectors, vectors.offset(corner, k, stride), mask)
                    old, new = builder.load(bits), builder.load(bit)
                    builder.store(builder.select(flags, builder.or_(old, new), old), bits)
                    builder.store(builder.add(new, new), bit)
                half = builder.zext(builder.load(bits), whole.type)
                whole = builder.or_(whole, builder.shl(half, vectors.constant(first, _INT64)))
            vectors.store(whole, vectors.offset(masks, row, 8))

        vectors.along_row(rows, piece)

    @helper
    def make_masks(rows: int, depth: int, left: Strided, masks: int) -> None:
        a, a_rows, across = left
        if across == size:
            for i in range(rows):
                row = a + read_integer(a_rows + 8 * i)
                for k in range(0, depth, MASK_BITS):
                    bits = nonzero_bits(row + k * size, depth - k)
                    write_integer(masks + 8 * (k // MASK_BITS * BLOCK_ROWS + i), bits)
        else:
            for k in range(0, depth, MASK_BITS):
                place = masks + 8 * (k // MASK_BITS * BLOCK_ROWS)
                bits_across(rows, depth - k, a + read_integer(a_rows) + k * across, across, place)

    return make_masks


def masked_panel(dtype: np.dtype) -> Any:
    """Makes a function for out = start + a @ b, over the columns of a that the masks name.

    b's rows are whole vectors, with no gap between. A `start` of 0 means zeros.
    """

    @instruction()
    def add_masked_rows(
        builder: ir.IRBuilder,
        rows: ir.Value,
        cols: ir.Value,
        masks: ir.Value,
        a: ir.Value,
        a_rows: ir.Value,
        across: ir.Value,
        b: ir.Value,
        start: ir.Value,
        start_stride: ir.Value,
        out: ir.Value,
        out_stride: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)
        count, edge = vector_count(vectors, cols)

        def emit(width: int) -> None:
            edges = [None] * (width - 1) + [edge]
            with vectors.loop(rows) as i:
                sums = [vectors.variable(vectors.constant(0)) for _ in edges]

                def places(base: ir.Value, stride: ir.Value) -> list[tuple[Any, ...]]:
                    row = vectors.offset(base, i, stride)
                    return [(vectors.offset(row, j, vectors.bytes), edges[j]) for j in range(width)]

                with builder.if_then(builder.icmp_signed("!=", start, I64(0))):
                    for total, place in zip(sums, places(start, start_stride), strict=True):
                        builder.store(vectors.load(*place), total)
                a_row = builder.add(a, vectors.entry(a_rows, i))
                with vectors.each_bit(vectors.entry(masks, i)) as bits:
                    k = _lowest_bit(builder, bits)
                    factor = vectors.broadcast(vectors.offset(a_row, k, across))
                    row = vectors.offset(b, k, width * vectors.bytes)
                    for j, total in enumerate(sums):
                        term = vectors.load(vectors.offset(row, j, vectors.bytes))
                        builder.store(
                            vectors.multiply_add(factor, term, builder.load(total)), total
                        )
                for total, place in zip(sums, places(out, out_stride), strict=True):
                    vectors.store(builder.load(total), *place)

        vectors.switch(count, range(1, MOST_SKIPPING_VECTORS + 1), emit)

    @large_helper
    def multiply_panel(
        shape: Any, left: Strided, masks: int, b: Rows, start: Rows, out: Rows
    ) -> None:
        (rows, cols, depth), (a, a_rows, across) = shape, left
        for k in range(0, depth, MASK_BITS):
            add_masked_rows(
                rows, cols, masks + k // MASK_BITS * BLOCK_ROWS * 8, a + k * across, a_rows, across,
                b[0] + k * b[1], start[0], start[1], out[0], out[1],
            )  # fmt: skip
            start = out

    return multiply_panel
