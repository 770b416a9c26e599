"""The blocked matrix product: out = bias + a @ b, with an optional formula run on the result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn_kernels.cpu import bfloat16, skipping, tiles
from xpnn_kernels.cpu.compiler import helper, large_helper
from xpnn_kernels.cpu.machine import read_integer, record_reader, run_kernel
from xpnn_kernels.cpu.records import (
    BLOCK_ROWS,
    MAP,
    MATMUL,
    MOST_SKIPPING_VECTORS,
    SKIPPING_VECTORS,
    STACK,
    STACK_ITEM,
)
from xpnn_kernels.cpu.runs import run_carrier
from xpnn_kernels.cpu.target import host
from xpnn_kernels.cpu.tiles import even_share

matmul_at, map_at = record_reader(MATMUL), record_reader(MAP)
stack_at, item_at = record_reader(STACK), record_reader(STACK_ITEM)
ITEM_BYTES = STACK_ITEM.itemsize


@helper
def element(matrix: Any, step: int, row: int, col: int) -> int:
    start = matrix.address + step * matrix.step_stride
    return start + row * matrix.row_stride + col * matrix.col_stride


@helper
def destination(args: Any, step: int, row: int, col: int, cols: int) -> tuple[int, int]:
    """The address and row stride at which to store the block that starts at (row, col)."""
    if args.strip:
        return args.strip, cols * args.out.col_stride
    return element(args.out, step, row, col), args.out.row_stride


@helper
def finish(args: Any, step: int, row: int, col: int, rows: int, cols: int) -> None:
    """Run the epilogue on a block of the product."""
    if args.epilogue.kernel:
        window = map_at(args.epilogue.record)
        address, stride = destination(args, step, row, col, cols)
        if args.is_column:
            rows, cols, stride = cols, rows, args.out.col_stride
        row += args.first_row
        window.row, window.col, window.rows, window.cols = row, col, rows, cols
        product = window.operands[args.product_operand]
        product.address = address - row * stride - col * args.out.col_stride
        product.step_stride, product.row_stride = 0, stride
        run_kernel(args.epilogue.kernel, args.epilogue.record, step)


def matmul(dtype: np.dtype, in_pairs: bool = False) -> Callable[[int, int], None]:
    """A block of b stays in the second-level cache while all of a passes it. Takes a `MATMUL`.

    b is contiguous along one axis, and must be packed unless that is its rows. Packed, b is a run
    of panels; to skip a's zeros it has to lie that way. Every element is one chain of multiply-adds
    in order of depth, or with `totals` one for each block of depth, so the other blocking does not
    change its bits. `in_pairs` multiplies in bfloat16, with both a and b packed.
    """
    size, lanes, tile_vectors = dtype.itemsize, host().lanes(dtype), host().tile_vectors
    multiply_panel, can_skip = tiles.tiled_panel(dtype, in_pairs), not in_pairs
    make_masks, skip_through_panel = skipping.mask_maker(dtype), skipping.masked_panel(dtype)
    transpose_square = tiles.square_transpose(dtype, in_pairs)
    copy_panel = bfloat16.pair_rows if in_pairs else tiles.panel_copy(dtype)
    pair_columns = bfloat16.pair_columns if in_pairs else copy_panel
    group = 2 if in_pairs else 1  # how much depth a packed element holds
    carry = run_carrier(dtype)

    @helper
    def packed(depth: int) -> int:
        return (depth + group - 1) // group

    @helper
    def padded(count: int) -> int:
        return (count + lanes - 1) & -lanes

    @helper
    def panel_width(args: Any, cols_left: int) -> int:
        left = padded(cols_left) // lanes
        if args.masks and left <= MOST_SKIPPING_VECTORS:
            return left * lanes
        return even_share(left, SKIPPING_VECTORS if args.masks else tile_vectors) * lanes

    @large_helper
    def pack_b(args: Any, corner: int, depth: int, cols: int) -> None:
        b, col = args.b, 0
        while col < cols:
            width = panel_width(args, cols - col)
            used, stride = min(width, cols - col), width * size
            panel = args.packed_b + col * padded(packed(depth)) * size
            source = corner + col * b.col_stride
            if b.col_stride == size:
                copy_panel(depth, used, source, b.row_stride, panel, stride)
            else:
                for j in range(0, used, lanes):
                    for k in range(0, depth, lanes * group):
                        transpose_square(
                            used - j,
                            depth - k,
                            source + j * b.col_stride + k * size,
                            b.col_stride,
                            panel + k // group * stride + j * size,
                            stride,
                        )
            col += width

    @large_helper
    def multiply_block(
        args: Any, step: int, row: int, col: int, k: int, rows: int, cols: int, depth: int
    ) -> None:
        if args.packed_a:
            corner = element(args.a, step, row, k)
            tables = args.packed_a, args.a_rows, args.a_cols
            strided = args.packed_a, args.a_rows, BLOCK_ROWS * size
            if in_pairs and args.a.col_stride == size:
                stride = read_integer(args.a_rows + 8)
                pair_columns(rows, depth, corner, args.a.row_stride, args.packed_a, stride)
            else:  # a transposed matrix
                copy_panel(depth, rows, corner, args.a.col_stride, args.packed_a, BLOCK_ROWS * size)
        else:
            tables = element(args.a, step, 0, 0), args.a_rows + 8 * row, args.a_cols + 8 * k
            strided = element(args.a, step, 0, k), tables[1], args.a.col_stride
        if can_skip and args.masks:
            make_masks(rows, depth, strided, args.masks)
        out, out_stride = destination(args, step, row, col, cols)
        j = 0
        while j < cols:
            width = panel_width(args, cols - j)
            if args.packed_b:
                b = args.packed_b + j * padded(packed(depth)) * size, width * size
            else:
                b = element(args.b, step, k, col + j), args.b.row_stride
            sums = out + j * size, out_stride
            bias = args.bias + (col + j) * size if args.bias and not k else 0
            start = sums if args.adds or (k and not args.totals) else (bias, 0)
            shape = rows, min(width, cols - j), packed(depth)
            if can_skip and args.masks:
                skip_through_panel(shape, strided, args.masks, b, start, sums)
            else:
                multiply_panel(shape, tables, b, start, sums)
            j += width
        if args.totals:
            for i in range(rows):
                carry(cols, out + i * out_stride, args.totals + 8 * (row + i) * cols, k)

    def run(record: int, step: int) -> None:
        args = matmul_at(record)
        col, first_block = 0, args.packed_b
        while col < args.cols:
            cols = min(args.block_cols, args.cols - col)
            k = 0
            while k < args.depth:
                depth = min(args.block_depth, args.depth - k)
                if args.packed_b and not args.b_is_packed:
                    pack_b(args, element(args.b, step, k, col), depth, cols)
                row = 0
                while row < args.rows:
                    rows = even_share(args.rows - row, BLOCK_ROWS)
                    multiply_block(args, step, row, col, k, rows, cols, depth)
                    if k + depth == args.depth:
                        finish(args, step, row, col, rows, cols)
                    row += rows
                k += depth
                args.packed_b += args.packed_b_stride
            col += cols
        args.packed_b = first_block

    return run


def stack() -> Callable[[int, int], None]:
    """Takes a `STACK`. To the epilogue, the products are one tall matrix."""

    def run(record: int, step: int) -> None:
        args = stack_at(record)
        product = matmul_at(args.product.record)
        for index in range(args.count):
            item = item_at(args.items + index * ITEM_BYTES)
            product.a.address, product.b.address, product.out.address = item.a, item.b, item.out
            product.first_row = index * product.rows
            run_kernel(args.product.kernel, args.product.record, step)

    return run
