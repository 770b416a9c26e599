"""Scaling the stored values of sparse rows, each by the line of its own column."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.gather import read_index
from xpnn_kernels.cpu.machine import prefetch, record_reader, scalar_reader, scalar_writer
from xpnn_kernels.cpu.matmul import element
from xpnn_kernels.cpu.records import BAD_COLUMN, COLUMN_LINES, FAR, OUTSIDE_CORE, STORED_VALUES

stored_values_at, column_lines_at = record_reader(STORED_VALUES), record_reader(COLUMN_LINES)
read, write_byte = scalar_reader(np.dtype(np.float64)), scalar_writer(np.dtype(np.uint8))
AHEAD = 16  # a column's line is asked for this many values ahead of its turn


@helper
def at(matrix: Any, row: int, col: int) -> float:
    return read(element(matrix, 0, row, col))


@helper
def rise(lines: Any, column: int, value: float) -> float:
    """From zero to the value."""
    total = 0.0
    for piece in range(lines.pieces):
        low, high = at(lines.knots, piece, column), at(lines.knots, piece + 1, column)
        span = min(max(value, low), high) - min(max(0.0, low), high)
        total += span * at(lines.slopes, piece, column)
    return total


@helper
def marks_of(lines: Any, column: int, value: float) -> int:
    marks = 0 if at(lines.core, 0, column) <= value <= at(lines.core, 1, column) else OUTSIDE_CORE
    for span in range(lines.spans):
        if at(lines.limits, 2 * span, column) <= value <= at(lines.limits, 2 * span + 1, column):
            return marks
    return marks | FAR


def scale_stored(source_dtype: np.dtype, dtype: np.dtype) -> Callable[[int, int], None]:
    """Takes a `STORED_VALUES`. Most lie on the piece through zero, and cost one look-up."""
    read_value, source_size = scalar_reader(source_dtype), source_dtype.itemsize
    write, size = scalar_writer(dtype), dtype.itemsize

    def run(record: int, step: int) -> None:
        args = stored_values_at(record)
        lines, every = column_lines_at(args.lines), 0
        cols, near, values, out = lines.cols, lines.near_zero, args.values, args.out
        count, columns, width = args.count, args.columns, args.index_bytes
        for entry in range(count):
            prefetch(near + 24 * read_index(columns, min(entry + AHEAD, count - 1), width))
            column = read_index(columns, entry, width)
            value, line = np.float64(read_value(values + entry * source_size)), near + 24 * column
            if not 0 <= column < cols:
                every |= BAD_COLUMN
            elif read(line) <= value <= read(line + 8):
                write(out + entry * size, value * read(line + 16))
            else:
                write(out + entry * size, rise(lines, column, value))
                marks = marks_of(lines, column, value)
                write_byte(args.marks + entry, marks)
                every |= marks
        args.every_mark = every

    return run
