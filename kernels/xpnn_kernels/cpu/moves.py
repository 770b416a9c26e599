"""Kernels that move rows about: a strided copy, and a table's look-up with its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import (
    instruction,
    prefetch,
    read_integer,
    record_reader,
    scalar_reader,
)
from xpnn_kernels.cpu.matmul import element
from xpnn_kernels.cpu.records import CACHE_LINE, COPY, LOOKUP, SUM_RUN, TALLY
from xpnn_kernels.cpu.runs import run_carrier, run_clearer, run_mover
from xpnn_kernels.cpu.vectors import FLOAT64, Vectors

copy_at, lookup_at, tally_at = record_reader(COPY), record_reader(LOOKUP), record_reader(TALLY)
TALLY_BYTES = TALLY.itemsize
# A larger table is not all in cache, so its rows are asked for this far ahead of their turn.
CACHED_BYTES, AHEAD_BYTES = 1 << 19, 2048


def copy(dtype: np.dtype) -> Callable[[int, int], None]:
    """Copies matrices of any strides, by vectors where the rows are contiguous. Takes a `COPY`."""
    size, copy_run = dtype.itemsize, run_mover(dtype, adds=False)

    @instruction()
    def copy_element(builder: ir.IRBuilder, source: ir.Value, out: ir.Value) -> None:
        vectors = Vectors(builder, dtype)
        vectors.store_first_lane(vectors.broadcast(source), out)

    def run(record: int, step: int) -> None:
        args = copy_at(record)
        cols, source_stride, out_stride = args.cols, args.source.col_stride, args.out.col_stride
        for index in range(args.count):
            source = element(args.source, step, 0, 0) + read_integer(
                args.source_offsets + 8 * index
            )
            out = element(args.out, step, 0, 0) + read_integer(args.out_offsets + 8 * index)
            for _ in range(args.rows):
                if source_stride == size and out_stride == size:
                    copy_run(cols, source, out)
                else:
                    for col in range(cols):
                        copy_element(source + col * source_stride, out + col * out_stride)
                source += args.source.row_stride
                out += args.out.row_stride

    return run


def token_reader(dtype: np.dtype) -> Any:
    read = scalar_reader(dtype)

    @helper
    def token(args: Any, step: int, row: int) -> int:
        """Always a row of the table, whatever the input holds."""
        value, last = read(element(args.tokens, step, row, 0)), args.table_rows - 1
        return last if value >= last else int(value) if value > 0 else 0

    return token


def lookup(dtype: np.dtype) -> Callable[[int, int], None]:
    """rows[i] = table[tokens[i]]. Takes a `LOOKUP`."""
    size, token, copy_run = dtype.itemsize, token_reader(dtype), run_mover(dtype, adds=False)

    def run(record: int, step: int) -> None:
        args = lookup_at(record)
        row_bytes = args.cols * size
        is_cached = args.table_rows * row_bytes <= CACHED_BYTES or row_bytes > AHEAD_BYTES
        ahead = args.count if is_cached else AHEAD_BYTES // max(row_bytes, CACHE_LINE)
        for row in range(args.count):
            if row + ahead < args.count:
                coming = element(args.table, step, token(args, step, row + ahead), 0)
                for line in range(coming & -CACHE_LINE, coming + row_bytes, CACHE_LINE):
                    prefetch(line)
            found = element(args.table, step, token(args, step, row), 0)
            copy_run(args.cols, found, element(args.rows, step, row, 0))

    return run


def scatter_add(dtype: np.dtype) -> Callable[[int, int], None]:
    """table[tokens[i]] += rows[i], from zero. Threads own rows of the table. Takes a `LOOKUP`.

    A token that comes more than `SUM_RUN` times gets a row of float64 totals.
    """
    token, clear, add_run = token_reader(dtype), run_clearer(dtype), run_mover(dtype, adds=True)
    carry, clear_words = run_carrier(dtype), run_clearer(FLOAT64)

    def run(record: int, step: int) -> None:
        args = lookup_at(record)
        first, stop, cols, unused = args.first, args.stop, args.cols, args.totals
        clear((stop - first) * cols, element(args.table, step, first, 0))
        clear_words((stop - first) * TALLY_BYTES // 8, args.tallies)
        for row in range(args.count):
            chosen = token(args, step, row)
            if first <= chosen < stop:
                sums = element(args.table, step, chosen, 0)
                tally = tally_at(args.tallies + (chosen - first) * TALLY_BYTES)
                if tally.count == SUM_RUN:
                    earlier = tally.totals
                    if not earlier:
                        tally.totals, unused = unused, unused + 8 * cols
                    carry(cols, sums, tally.totals, earlier)
                    clear(cols, sums)
                    tally.count = 0
                tally.count += 1
                add_run(cols, element(args.rows, step, row, 0), sums)
        if unused != args.totals:
            for chosen in range(first, stop):
                totals = tally_at(args.tallies + (chosen - first) * TALLY_BYTES).totals
                if totals:
                    carry(cols, element(args.table, step, chosen, 0), totals, 1)

    return run
