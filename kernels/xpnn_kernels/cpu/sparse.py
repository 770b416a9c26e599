"""The product of compressed sparse rows and a dense matrix."""

from collections.abc import Callable

import numpy as np

from xpnn_kernels.cpu.machine import read_integer, record_reader
from xpnn_kernels.cpu.matvec import row_combiner
from xpnn_kernels.cpu.records import SPARSE_MATMUL

sparse_matmul_at = record_reader(SPARSE_MATMUL)


def sparse_matmul(dtype: np.dtype) -> Callable[[int, int], None]:
    """out = a @ b + bias. Takes a `SPARSE_MATMUL`. A row's sums stay in registers."""
    size, combine = dtype.itemsize, row_combiner(dtype, is_compressed=True)

    def run(record: int, step: int) -> None:
        args = sparse_matmul_at(record)
        for row in range(args.rows):
            first = read_integer(args.row_starts + 8 * row)
            count = read_integer(args.row_starts + 8 * row + 8) - first
            columns, values = args.columns + 4 * first, args.a.address + size * first
            combine(args, step, columns, count, values, args.out + row * args.cols * size)

    return run
