"""Picking a batch's rows from the data set, and converting them on the way."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import (
    instruction,
    prefetch,
    read_integer,
    record_reader,
    scalar_reader,
    write_integer,
)
from xpnn_kernels.cpu.matmul import element
from xpnn_kernels.cpu.records import CACHE_LINE, GATHER, MATRIX, SPARSE
from xpnn_kernels.cpu.runs import run_clearer
from xpnn_kernels.cpu.vectors import I64, Vectors

gather_at, matrix_at = record_reader(GATHER), record_reader(MATRIX)
sparse_at, read_int32 = record_reader(SPARSE), scalar_reader(np.dtype(np.int32))

# Rows are asked for this far ahead of their turn, and a smaller batch a whole step ahead.
AHEAD_BYTES = 8192


def gather(source_dtype: np.dtype, dtype: np.dtype) -> Callable[[int, int], None]:
    """out[i] = source[indices[i]], for a source of any strides. Takes a `GATHER`.

    The indices of the step after the last must be readable; their values do not matter.
    """
    source_size, size = source_dtype.itemsize, dtype.itemsize

    @instruction()
    def copy_row(
        builder: ir.IRBuilder, cols: ir.Value, row: ir.Value, stride: ir.Value, out: ir.Value
    ) -> None:
        vectors = Vectors(builder, dtype)

        def copy(col: ir.Value, mask: ir.Value | None) -> None:
            value = vectors.load(vectors.offset(row, col, source_size), mask, source_dtype)
            value = vectors.convert(value, source_dtype, dtype)
            vectors.store(value, vectors.offset(out, col, size), mask)

        with builder.if_else(builder.icmp_signed("==", stride, I64(source_size))) as (dense, apart):
            with dense:
                vectors.along_row(cols, copy)
            with apart, vectors.loop(cols) as col:
                value = vectors.broadcast(vectors.offset(row, col, stride), source_dtype)
                value = vectors.convert(value, source_dtype, dtype)
                vectors.store_first_lane(value, vectors.offset(out, col, size))

    def run(record: int, step: int) -> None:
        args = gather_at(record)
        source = matrix_at(args.source)
        rows, cols = args.rows, args.cols
        data, row_stride, col_stride = source.address, source.row_stride, source.col_stride
        data += args.first_col * col_stride
        indices, out = element(args.indices, step, 0, 0), element(args.out, step, 0, 0)
        if args.row_table:
            in_place = col_stride == size
            for row in range(rows):
                chosen = data + read_integer(indices + 8 * row) * row_stride
                copied = out + row * args.out.row_stride
                write_integer(args.row_table + 8 * row, chosen if in_place else copied)
            if in_place:
                return
        row_bytes = cols * source_size if col_stride == source_size else source_size
        is_small = rows * row_bytes <= AHEAD_BYTES
        ahead = args.indices.step_stride if is_small else 8 * max(AHEAD_BYTES // row_bytes, 1)
        for row in range(rows):
            coming = data + read_integer(indices + 8 * row + ahead) * row_stride
            for line in range(coming & -CACHE_LINE, coming + row_bytes, CACHE_LINE):
                prefetch(line)
            chosen = data + read_integer(indices + 8 * row) * row_stride
            copy_row(cols, chosen, col_stride, out + row * args.out.row_stride)

    return run


@helper
def read_index(array: int, position: int, index_bytes: int) -> int:
    return (
        read_int32(array + 4 * position) if index_bytes == 4 else read_integer(array + 8 * position)
    )


def gather_sparse(source_dtype: np.dtype, dtype: np.dtype) -> Callable[[int, int], None]:
    """As `gather`, from compressed sparse rows. Entries in the same place add up."""
    source_size, size = source_dtype.itemsize, dtype.itemsize

    clear = run_clearer(dtype)

    @instruction()
    def add_entry(builder: ir.IRBuilder, entry: ir.Value, out: ir.Value) -> None:
        vectors = Vectors(builder, dtype)
        value = vectors.convert(vectors.broadcast(entry, source_dtype), source_dtype, dtype)
        vectors.store_first_lane(builder.fadd(vectors.broadcast(out), value), out)

    def run(record: int, step: int) -> None:
        args = gather_at(record)
        source = sparse_at(args.source)
        values, columns, width = source.values, source.columns, source.index_bytes
        for row in range(args.rows):
            chosen = read_integer(element(args.indices, step, row, 0))
            out = element(args.out, step, row, 0)
            clear(args.cols, out)
            first = read_index(source.row_starts, chosen, width)
            for entry in range(first, read_index(source.row_starts, chosen + 1, width)):
                add_entry(
                    values + entry * source_size, out + read_index(columns, entry, width) * size
                )

    return run
