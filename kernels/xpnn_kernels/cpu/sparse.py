"""Products of a batch of compressed sparse rows, which are read where they lie in the data set.

Each takes a `SPARSE_MATMUL`. The values have the product's dtype, and the indices are int32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn_kernels.cpu.compiler import helper, large_helper
from xpnn_kernels.cpu.gather import read_int32, sparse_at
from xpnn_kernels.cpu.machine import read_integer, record_reader, write_integer
from xpnn_kernels.cpu.matmul import destination, element, finish, matmul_at
from xpnn_kernels.cpu.matvec import row_combiner
from xpnn_kernels.cpu.records import BLOCK_ROWS, CURSOR, SPARSE_MATMUL
from xpnn_kernels.cpu.runs import multiple_adder, run_carrier, run_clearer

sparse_matmul_at, cursor_at = record_reader(SPARSE_MATMUL), record_reader(CURSOR)
CURSOR_BYTES, PAST_ALL = CURSOR.itemsize, 1 << 62


@helper
def entries(args: Any, step: int, sample: int) -> tuple[int, int]:
    """Where the stored values of this row of the batch start and stop."""
    row = read_integer(element(args.indices, step, sample, 0))
    start = sparse_at(args.source).row_starts + 4 * row
    return read_int32(start), read_int32(start + 4)


def sparse_matmul(dtype: np.dtype) -> Callable[[int, int], None]:
    """out = a @ b + bias. A row's sums stay in registers."""
    size, combine = dtype.itemsize, row_combiner(dtype, is_compressed=True)

    def run(record: int, step: int) -> None:
        args = sparse_matmul_at(record)
        product, source = matmul_at(args.product), sparse_at(args.source)
        for row in range(0, product.rows, BLOCK_ROWS):
            rows = min(BLOCK_ROWS, product.rows - row)
            out, stride = destination(product, step, row, 0, product.cols)
            for i in range(rows):
                first, stop = entries(args, step, row + i)
                columns, values = source.columns + 4 * first, source.values + size * first
                combine(product, step, columns, stop - first, values, out + i * stride)
            finish(product, step, row, 0, rows, product.cols)

    return run


@helper
def move_to(cursor: Any, entry: int, columns: int) -> None:
    cursor.entry = entry
    cursor.column = read_int32(columns + 4 * entry) if entry < cursor.stop else PAST_ALL


def transposed_sparse_matmul(dtype: np.dtype) -> Callable[[int, int], None]:
    """out = a.T @ b, for rows of a whose columns ascend.

    It makes a block of out at a time, so that an update can take it from the cache. A cursor in
    each row of a waits at the first value that belongs to a later block.
    """
    size, add_multiple = dtype.itemsize, multiple_adder(dtype)
    clear, carry = run_clearer(dtype), run_carrier(dtype)

    @large_helper
    def add_up(args: Any, step: int, first: int, stop: int, out: int) -> int:
        """Add the values in these columns of a. Lists the rows of out that got any."""
        product, source = matmul_at(args.product), sparse_at(args.source)
        cols, run, used = product.cols, product.block_depth, 0
        for sample in range(product.depth):
            cursor = cursor_at(args.cursors + sample * CURSOR_BYTES)
            while cursor.column < stop:
                row = cursor.column - first
                sums, terms = out + row * cols * size, read_integer(args.tallies + 8 * row)
                write_integer(args.tallies + 8 * row, terms + 1)
                if terms == 0:
                    write_integer(args.used + 8 * used, row)
                    used += 1
                elif product.totals and terms % run == 0:
                    carry(cols, sums, product.totals + 8 * row * cols, terms - run)
                    clear(cols, sums)
                value = source.values + size * cursor.entry
                add_multiple(cols, value, element(product.b, step, sample, 0), sums)
                move_to(cursor, cursor.entry + 1, source.columns)
        for place in range(used):
            row = read_integer(args.used + 8 * place)
            if product.totals and read_integer(args.tallies + 8 * row) > run:
                carry(cols, out + row * cols * size, product.totals + 8 * row * cols, 1)
            write_integer(args.tallies + 8 * row, 0)
        return used

    def run(record: int, step: int) -> None:
        args = sparse_matmul_at(record)
        product, columns = matmul_at(args.product), sparse_at(args.source).columns
        cols, strip = product.cols, product.strip
        for sample in range(product.depth):
            cursor = cursor_at(args.cursors + sample * CURSOR_BYTES)
            entry, cursor.stop = entries(args, step, sample)
            move_to(cursor, entry, columns)
            while cursor.column < args.first_col:
                move_to(cursor, cursor.entry + 1, columns)
        row = 0
        while row < product.rows:
            rows, first = min(args.block_rows, product.rows - row), args.first_col + row
            out, _ = destination(product, step, row, 0, cols)
            if not strip:  # which is left clear after each block
                clear(rows * cols, out)
            used = add_up(args, step, first, first + rows, out)
            if not args.finishes_used_only:
                finish(product, step, row, 0, rows, cols)
            for place in range(used if strip else 0):
                own = read_integer(args.used + 8 * place)
                if args.finishes_used_only:
                    product.strip = strip + own * cols * size
                    finish(product, step, row + own, 0, 1, cols)
                clear(cols, strip + own * cols * size)
            product.strip, row = strip, row + rows

    return run
