"""Choosing, at each step, whether a product skips its left matrix's zeros."""

from collections.abc import Callable

import numpy as np

from xpnn_kernels.cpu import skipping
from xpnn_kernels.cpu.machine import read_integer, record_reader, run_kernel
from xpnn_kernels.cpu.matmul import element, matmul_at
from xpnn_kernels.cpu.records import CHOICE, MASK_BITS
from xpnn_kernels.cpu.target import host

SAMPLES = 16

choice_at = record_reader(CHOICE)


def choose(dtype: np.dtype) -> Callable[[int, int], None]:
    """Takes a `CHOICE`, and samples a. Both calls give the same bits."""
    size, lanes, nonzero_bits = dtype.itemsize, host().lanes(dtype), skipping.bit_reader(dtype)
    may_skip = skipping.skip_checker(dtype)

    def run(record: int, step: int) -> None:
        choice = choice_at(record)
        args = matmul_at(choice.dense.record)
        is_along = args.a.col_stride == size
        lines, length = (args.rows, args.depth) if is_along else (args.depth, args.rows)
        corner, each, nonzero = element(args.a, step, 0, 0), min(length, MASK_BITS), 0
        for sample in range(SAMPLES):
            index = sample * lines // SAMPLES
            line = corner + (
                read_integer(args.a_rows + 8 * index) if is_along else index * args.a.col_stride
            )
            start = (length - each) * (7 * sample % SAMPLES) // SAMPLES & -lanes
            nonzero += skipping.bit_count(nonzero_bits(line + start * size, each))
        pays = nonzero * MASK_BITS <= choice.most_nonzero * each * SAMPLES
        call = (
            choice.skipping
            if pays and may_skip(args, element(args.b, step, 0, 0))
            else choice.dense
        )
        run_kernel(call.kernel, call.record, step)

    return run
