"""The blocked matrix product: out = bias + a @ b, with an optional formula run on the result."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn_kernels.cpu import tiles
from xpnn_kernels.cpu.compiler import helper
from xpnn_kernels.cpu.machine import record_reader, run_kernel
from xpnn_kernels.cpu.records import MAP, MATMUL
from xpnn_kernels.cpu.target import host

matmul_at, map_at = record_reader(MATMUL), record_reader(MAP)


@helper
def element(matrix: Any, step: int, row: int, col: int) -> int:
    start = matrix.address + step * matrix.step_stride
    return start + row * matrix.row_stride + col * matrix.col_stride


@helper
def even_share(left: int, most: int) -> int:
    """How many of `left` to take next, so that no thin piece remains: 7 is 4 + 3, not 6 + 1."""
    return most if left >= 2 * most else left if left <= most else (left + 1) // 2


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
        window.row, window.col, window.rows, window.cols = row, col, rows, cols
        address, stride = destination(args, step, row, col, cols)
        product = window.operands[args.product_operand]
        product.address = address - row * stride - col * args.out.col_stride
        product.step_stride, product.row_stride = 0, stride
        run_kernel(args.epilogue.kernel, args.epilogue.record, step)


def matmul(dtype: np.dtype) -> Callable[[int, int], None]:
    """A block of b stays in the second-level cache while all of a passes it. Takes a `MATMUL`.

    a and b are each contiguous along one axis; b must be packed unless that is its rows. Packed, b
    is a run of panels, each as wide as a tile. Every element is one chain of multiply-adds in order
    of depth, so neither blocking nor threads change its bits.
    """
    size, lanes = dtype.itemsize, host().lanes(dtype)
    tile_rows, tile_vectors = host().tile_rows, host().tile_vectors
    multiply_tile = tiles.tile(dtype)
    copy_panel, transpose_square = tiles.panel_copy(dtype), tiles.square_transpose(dtype)

    @helper
    def padded(count: int) -> int:
        return (count + lanes - 1) & -lanes

    @helper
    def panel_width(cols_left: int) -> int:
        return even_share(padded(cols_left) // lanes, tile_vectors) * lanes

    @helper
    def pack_b(args: Any, corner: int, depth: int, cols: int) -> None:
        b, col = args.b, 0
        while col < cols:
            width = panel_width(cols - col)
            used, stride = min(width, cols - col), width * size
            panel = args.packed_b + col * padded(depth) * size
            source = corner + col * b.col_stride
            if b.col_stride == size:
                copy_panel(depth, used, source, b.row_stride, panel, stride)
            else:
                for j in range(0, used, lanes):
                    for k in range(0, depth, lanes):
                        transpose_square(
                            used - j,
                            depth - k,
                            source + j * b.col_stride + k * size,
                            b.col_stride,
                            panel + k * stride + j * size,
                            stride,
                        )
            col += width

    @helper
    def multiply_block(
        args: Any, step: int, row: int, col: int, k: int, rows: int, cols: int, depth: int
    ) -> None:
        a = element(args.a, step, row, k)
        a_row_stride, a_col_stride = args.a.row_stride, args.a.col_stride
        if args.packed_a:  # only a transposed a is packed
            copy_panel(depth, rows, a, a_col_stride, args.packed_a, padded(rows) * size)
            a, a_col_stride = args.packed_a, padded(rows) * size
        out, out_stride = destination(args, step, row, col, cols)
        if k:
            start, start_stride = out, out_stride
        else:
            start, start_stride = args.bias + col * size if args.bias else 0, 0

        j = 0
        while j < cols:
            width = panel_width(cols - j)
            if args.packed_b:
                b, b_stride = args.packed_b + j * padded(depth) * size, width * size
            else:
                b, b_stride = element(args.b, step, k, col + j), args.b.row_stride
            i = 0
            while i < rows:
                height = even_share(rows - i, tile_rows)
                multiply_tile(
                    height,
                    min(width, cols - j),
                    depth,
                    a + i * a_row_stride,
                    a_row_stride,
                    a_col_stride,
                    b,
                    b_stride,
                    start + i * start_stride + j * size if start else 0,
                    start_stride,
                    out + i * out_stride + j * size,
                    out_stride,
                )
                i += height
            j += width

    def run(record: int, step: int) -> None:
        args = matmul_at(record)
        col = 0
        while col < args.cols:
            cols = min(args.block_cols, args.cols - col)
            k = 0
            while k < args.depth:
                depth = min(args.block_depth, args.depth - k)
                if args.packed_b:
                    pack_b(args, element(args.b, step, k, col), depth, cols)
                row = 0
                while row < args.rows:
                    rows = even_share(args.rows - row, args.block_rows)
                    multiply_block(args, step, row, col, k, rows, cols, depth)
                    if k + depth == args.depth:
                        finish(args, step, row, col, rows, cols)
                    row += rows
                k += depth
            col += cols

    return run
