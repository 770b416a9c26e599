"""Kernels that move rows about: a strided copy, and a table's look-up with its gradient."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import instruction, read_integer, record_reader, scalar_reader
from xpnn_kernels.cpu.matmul import element
from xpnn_kernels.cpu.records import COPY, LOOKUP
from xpnn_kernels.cpu.runs import run_clearer, run_mover
from xpnn_kernels.cpu.vectors import Vectors

copy_at, lookup_at = record_reader(COPY), record_reader(LOOKUP)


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


def _token_reader(dtype: np.dtype) -> Any:
    read = scalar_reader(dtype)

    @helper
    def token(args: Any, step: int, row: int) -> int:
        """Always a row of the table, whatever the input holds."""
        value, last = read(element(args.tokens, step, row, 0)), args.table_rows - 1
        return last if value >= last else int(value) if value > 0 else 0

    return token


def lookup(dtype: np.dtype) -> Callable[[int, int], None]:
    """rows[i] = table[tokens[i]]. Takes a `LOOKUP`."""
    token, copy_run = _token_reader(dtype), run_mover(dtype, adds=False)

    def run(record: int, step: int) -> None:
        args = lookup_at(record)
        for row in range(args.count):
            found = element(args.table, step, token(args, step, row), 0)
            copy_run(args.cols, found, element(args.rows, step, row, 0))

    return run


def scatter_add(dtype: np.dtype) -> Callable[[int, int], None]:
    """table[tokens[i]] += rows[i], from zero. Threads own rows of the table. Takes a `LOOKUP`."""
    token, clear, add_run = _token_reader(dtype), run_clearer(dtype), run_mover(dtype, adds=True)

    def run(record: int, step: int) -> None:
        args = lookup_at(record)
        clear((args.stop - args.first) * args.cols, element(args.table, step, args.first, 0))
        for row in range(args.count):
            chosen = token(args, step, row)
            if args.first <= chosen < args.stop:
                add_run(
                    args.cols,
                    element(args.rows, step, row, 0),
                    element(args.table, step, chosen, 0),
                )

    return run
