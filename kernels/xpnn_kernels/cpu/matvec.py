"""Products with a single row or column, such as those of a step on one sample.

With one row there is nothing to reuse, so the time goes in reading the matrix. These read it once,
in place. If they can trust it to be finite, they skip the rows that a zero multiplies: most pixels,
and half of a ReLU's outputs. If not, to look at those rows would cost as much as to multiply them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from xpnn_kernels.cpu.compiler import helper, large_helper
from xpnn_kernels.cpu.machine import instruction, record_reader, scalar_reader, write_integer
from xpnn_kernels.cpu.matmul import destination, element, finish, matmul_at
from xpnn_kernels.cpu.records import RANK_ONE_UPDATE, SUM_RUN
from xpnn_kernels.cpu.runs import run_carrier
from xpnn_kernels.cpu.target import host
from xpnn_kernels.cpu.tiles import even_share, vector_count
from xpnn_kernels.cpu.vectors import I32, I64, Vectors

# Eight independent sums keep two multiply-add units of latency four busy.
WIDTH = 8

rank_one_update_at = record_reader(RANK_ONE_UPDATE)


def nonzero_finder(dtype: np.dtype) -> Any:
    read, size = scalar_reader(dtype), dtype.itemsize

    @instruction(types.int64)
    def compress(
        builder: ir.IRBuilder, vector: ir.Value, length: ir.Value, found: ir.Value
    ) -> ir.Value:
        vectors = Vectors(builder, dtype)
        count = vectors.variable(I64(0))

        def piece(start: ir.Value, mask: ir.Value | None) -> None:
            values = vectors.load(vectors.offset(vector, start, size), mask)
            wanted = builder.fcmp_unordered("!=", values, vectors.constant(0))
            kept = builder.add(vectors.set_lanes(wanted), vectors.splat(builder.trunc(start, I32)))
            vectors.store(kept, vectors.offset(found, builder.load(count), 4))
            builder.store(builder.add(builder.load(count), vectors.count(wanted)), count)

        vectors.along_row(length, piece)
        return builder.load(count)

    @helper
    def find_nonzero(vector: int, stride: int, length: int, found: int) -> int:
        """List the nonzero elements' positions as int32 at `found`, which has a vector to spare."""
        if stride == size:
            return compress(vector, length, found)
        count = 0
        for position in range(length):
            write_integer(found + 4 * count, position)
            count += read(vector + position * stride) != 0  # a branch here would be a coin toss
        return count

    return find_nonzero


def _listed(vectors: Vectors, found: ir.Value, index: ir.Value) -> ir.Value:
    builder = vectors.builder
    return builder.zext(
        builder.load(builder.inttoptr(vectors.offset(found, index, 4), I32.as_pointer())), I64
    )


Pieces = list[tuple[ir.Value, Any]]


def _for_each_width(vectors: Vectors, cols: ir.Value, emit: Callable[[Pieces], None]) -> None:
    """Emit code for each count of vectors; `emit` gets each vector's byte offset and mask.

    A ragged last vector is moved back to overlap its neighbour. A masked one would reach into the
    next row, and a load from there would have to wait for it to be stored.
    """
    count, edge = vector_count(vectors, cols)
    last = vectors.offset(I64(-vectors.bytes), cols, vectors.dtype.itemsize)

    def emit_width(width: int) -> None:
        whole: Pieces = [(I64(j * vectors.bytes), None) for j in range(width - 1)]
        emit([*whole, (last, None)] if whole else [(I64(0), edge)])

    vectors.switch(count, range(1, WIDTH + 1), emit_width)


def row_combiner(dtype: np.dtype, is_compressed: bool = False) -> Any:
    """Makes a function for out = bias + the listed rows of b, each times its element of a.

    A list at 0 means every row, which is quicker. A compressed a has elements for the listed rows
    alone. With `totals`, the terms are summed in runs of `block_depth`.
    """
    size, lanes, carry = dtype.itemsize, host().lanes(dtype), run_carrier(dtype)

    @instruction()
    def combine_rows(
        builder: ir.IRBuilder,
        found: ir.Value,
        first: ir.Value,
        stop: ir.Value,
        cols: ir.Value,
        a: ir.Value,
        a_stride: ir.Value,
        b: ir.Value,
        b_stride: ir.Value,
        bias: ir.Value,
        out: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)

        def emit(pieces: Pieces) -> None:
            sums = [(vectors.variable(vectors.constant(0)), at, mask) for at, mask in pieces]
            with builder.if_then(builder.icmp_signed("!=", bias, I64(0))):
                for total, at, mask in sums:
                    builder.store(vectors.load(builder.add(bias, at), mask), total)

            def add_row(k: ir.Value, place: ir.Value) -> None:
                factor = vectors.broadcast(vectors.offset(a, place, a_stride))
                # Loads that add two registers to find their address are a third slower here.
                row = vectors.opaque(vectors.offset(b, k, b_stride))
                for total, at, mask in sums:
                    piece = vectors.load(builder.add(row, at), mask)
                    builder.store(vectors.multiply_add(factor, piece, builder.load(total)), total)

            with builder.if_else(builder.icmp_signed("==", found, I64(0))) as (every, listed):
                with every, vectors.loop(stop, first) as k:
                    add_row(k, k)
                with listed, vectors.loop(stop, first) as index:
                    k = _listed(vectors, found, index)
                    add_row(k, index if is_compressed else k)
            for total, at, mask in sums:
                vectors.store(builder.load(total), builder.add(out, at), mask)

        _for_each_width(vectors, cols, emit)

    @large_helper
    def combine(args: Any, step: int, found: int, count: int, a: int, out: int) -> None:
        a_stride, col = args.a.col_stride, 0
        while col < args.cols:
            left = args.cols - col
            cols = min(even_share((left + lanes - 1) // lanes, WIDTH) * lanes, left)
            b, b_stride = element(args.b, step, 0, col), args.b.row_stride
            bias = args.bias + col * size if args.bias else 0
            first, sums = 0, out + col * size
            while True:
                stop = min(first + args.block_depth, count) if args.totals else count
                combine_rows(found, first, stop, cols, a, a_stride, b, b_stride, bias, sums)
                if first or stop < count:
                    carry(cols, sums, args.totals, first)
                if stop == count:
                    break
                first, bias = stop, 0
            col += cols

    return combine


def row_times_matrix(dtype: np.dtype) -> Callable[[int, int], None]:
    """Takes a `MATMUL` of one row, b contiguous along its rows, and `packed_a` for a list."""
    find_nonzero, combine = nonzero_finder(dtype), row_combiner(dtype)

    def run(record: int, step: int) -> None:
        args = matmul_at(record)
        a = element(args.a, step, 0, 0)
        count = args.depth
        if args.trusts_b:
            count = find_nonzero(a, args.a.col_stride, args.depth, args.packed_a)
        out, _ = destination(args, step, 0, 0, args.cols)
        combine(args, step, args.packed_a if count < args.depth else 0, count, a, out)
        finish(args, step, 0, 0, 1, args.cols)

    return run


def row_times_transpose(dtype: np.dtype) -> Callable[[int, int], None]:
    """Takes a `MATMUL` of one contiguous row, and b contiguous along its columns."""
    size = dtype.itemsize

    @instruction()
    def dot(
        builder: ir.IRBuilder,
        length: ir.Value,
        a: ir.Value,
        b: ir.Value,
        bias: ir.Value,
        out: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)
        total = vectors.variable(vectors.constant(0))

        def accumulate(k: ir.Value, mask: ir.Value | None) -> None:
            left, right = (vectors.load(vectors.offset(row, k, size), mask) for row in (a, b))
            builder.store(vectors.multiply_add(left, right, builder.load(total)), total)

        is_short = builder.icmp_signed("<=", length, I64(SUM_RUN * vectors.lanes))
        with builder.if_else(is_short) as branches:
            for branch, sums in zip(branches, ([], [total]), strict=True):
                with branch:
                    vectors.along_row(length, accumulate, sums)
        builder.store(vectors.across_lanes(builder.fadd, builder.load(total)), total)
        with builder.if_then(builder.icmp_signed("!=", bias, I64(0))):
            builder.store(builder.fadd(builder.load(total), vectors.broadcast(bias)), total)
        vectors.store_first_lane(builder.load(total), out)

    def run(record: int, step: int) -> None:
        args = matmul_at(record)
        a, b = element(args.a, step, 0, 0), element(args.b, step, 0, 0)
        out, _ = destination(args, step, 0, 0, args.cols)
        depth, stride, bias = args.depth, args.b.col_stride, args.bias
        bias_stride = size if bias and not args.is_column else 0
        for col in range(args.cols):
            dot(depth, a, b + col * stride, bias + col * bias_stride, out + col * size)
        finish(args, step, 0, 0, 1, args.cols)

    return run


def rank_one_update(dtype: np.dtype) -> Callable[[int, int], None]:
    """out -= lr * a @ b, for a column a and a contiguous row b. Takes a `RANK_ONE_UPDATE`."""
    size, lanes = dtype.itemsize, host().lanes(dtype)
    find_nonzero = nonzero_finder(dtype)

    @instruction()
    def update_rows(
        builder: ir.IRBuilder,
        found: ir.Value,
        skip: ir.Value,
        count: ir.Value,
        cols: ir.Value,
        a: ir.Value,
        a_stride: ir.Value,
        b: ir.Value,
        lr: ir.Value,
        out: ir.Value,
        out_stride: ir.Value,
    ) -> None:
        vectors = Vectors(builder, dtype)
        scale = builder.fneg(vectors.broadcast(lr))

        def emit(pieces: Pieces) -> None:
            moves = [
                builder.fmul(scale, vectors.load(builder.add(b, at), mask)) for at, mask in pieces
            ]
            with vectors.loop(count) as index:
                i = _listed(vectors, found, builder.mul(index, skip))
                factor = vectors.broadcast(vectors.offset(a, i, a_stride))
                row = vectors.offset(out, i, out_stride)
                places = [(builder.add(row, at), mask) for at, mask in pieces]
                olds = [vectors.load(*place) for place in places]
                for move, old, place in zip(moves, olds, places, strict=True):
                    vectors.store(vectors.multiply_add(factor, move, old), *place)

        _for_each_width(vectors, cols, emit)

    def run(record: int, step: int) -> None:
        args = rank_one_update_at(record)
        a, a_stride, lr = (
            element(args.a, step, 0, 0),
            args.a.row_stride,
            element(args.lr, step, 0, 0),
        )
        count = find_nonzero(a, a_stride, args.rows, args.scratch)
        col = 0
        while col < args.cols:
            left = args.cols - col
            cols = min(even_share((left + lanes - 1) // lanes, WIDTH) * lanes, left)
            b, out = element(args.b, step, 0, 0) + col * size, element(args.out, step, 0, col)
            # Rows narrower than a vector are taken well apart, so that none waits for the last.
            skip, stride = 1 if cols >= lanes else min(4, count), args.out.row_stride
            for first in range(skip):
                some = (count - first + skip - 1) // skip
                update_rows(
                    args.scratch + 4 * first, skip, some, cols, a, a_stride, b, lr, out, stride
                )
            col += cols

    return run
