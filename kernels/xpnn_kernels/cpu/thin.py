"""The product of a matrix that is mostly zeros, such as one-hot rows or pixels, and a dense one.

The zeros are found a vector at a time, so the time goes with the other values. Those are summed in
order of depth, as the dense kernel sums them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import read_integer, write_integer
from xpnn_kernels.cpu.matmul import destination, element, finish, matmul_at
from xpnn_kernels.cpu.matvec import nonzero_finder, row_combiner
from xpnn_kernels.cpu.records import CACHE_LINE, MASK_BITS
from xpnn_kernels.cpu.skipping import bit_reader, lowest_bit, skip_checker


def thin_matmul(dtype: np.dtype) -> Callable[[int, int], None]:
    """Takes a `MATMUL` with a contiguous along one axis, and b along its rows.

    `packed_a` has room for `MASK_BITS` lists of positions, each after its count, or for one list
    if a is contiguous along its rows.
    """
    size, combine, find_nonzero = dtype.itemsize, row_combiner(dtype), nonzero_finder(dtype)
    nonzero_bits, may_skip = bit_reader(dtype), skip_checker(dtype)

    @helper
    def list_across(args: Any, corner: int, rows: int, room: int) -> None:
        for i in range(rows):
            write_integer(args.packed_a + i * room, 0)
        lists, stride = args.packed_a, args.a.col_stride
        for k in range(args.depth):
            bits = nonzero_bits(corner + k * stride, rows)
            while bits:
                own = lists + lowest_bit(bits) * room
                count = read_integer(own) + 1
                write_integer(own, count)
                write_integer(own + 4 + 4 * count, k)  # an int32, whose upper half is spare
                bits &= bits - 1

    def run(record: int, step: int) -> None:
        args = matmul_at(record)
        is_along, room = args.a.col_stride == size, 4 * args.depth + CACHE_LINE
        skips = may_skip(args, element(args.b, step, 0, 0))
        for row in range(0, args.rows, MASK_BITS):
            rows = min(MASK_BITS, args.rows - row)
            out, out_stride = destination(args, step, row, 0, args.cols)
            if skips and not is_along:
                list_across(args, element(args.a, step, row, 0), rows, room)
            for i in range(rows):
                a = element(args.a, step, row + i, 0)
                if not skips:
                    found, count = 0, args.depth
                elif is_along:
                    found = args.packed_a
                    count = find_nonzero(a, size, args.depth, found)
                else:
                    found = args.packed_a + i * room + 8
                    count = read_integer(found - 8)
                combine(args, step, found, count, a, out + i * out_stride)
            finish(args, step, row, 0, rows, args.cols)

    return run
