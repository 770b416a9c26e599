"""Matrix products too small to be worth a launch of their own.

Their cost is the wait for memory, not arithmetic. So the operands are read straight through the
cache, with no staging, and a window of few elements is kept busy by cutting the depth into slices.
"""

from typing import Any, TypeAlias

from numpy import int64

from xpnn_kernels.cuda.blocks import Matrix, Window, divided, load
from xpnn_kernels.cuda.compiler import cuda, routine
from xpnn_kernels.cuda.layout import CELL, MOST_SLICES

SUMS = CELL * CELL
IN_FLIGHT = 4  # steps of depth whose loads are issued together

Layout: TypeAlias = tuple[int, int, int, int]
"""The fields of `layout.Cells`, then whether b is contiguous along its depth."""


@routine
def _accumulate(sums: Any, height: int, a: Matrix, rows: Any, b: Matrix, cols: Any, k: int) -> None:
    for c in range(CELL):
        right = b[0][cols[c] + k * b[1]]
        for r in range(height):
            sums[r * CELL + c] += a[0][rows[r] + k * a[2]] * right


@routine
def _product(
    window: Window,
    shared: Any,
    real: Any,
    layout: Layout,
    depth: int,
    a: Matrix,
    b: Matrix,
    bias: Matrix,
    has_bias: bool,
    out: Matrix,
    starts: tuple[int, int, int],
) -> None:
    top, bottom, left, right, _ = window
    height, across_bits, slice_bits, along_depth = layout
    a_start, b_start, out_start = starts
    thread, threads = cuda.threadIdx.x, cuda.blockDim.x
    slices, cells, across = 1 << slice_bits, threads >> slice_bits, 1 << across_bits
    # Neighbouring threads must read neighbouring elements of b.
    if along_depth:
        cell, part = thread >> slice_bits, thread & (slices - 1)
    else:
        part, cell = divided(thread, cells)
    plane = threads + MOST_SLICES  # one spare element a slice spreads them over the banks

    sums = cuda.local.array(SUMS, real)
    rows = cuda.local.array(CELL, int64)
    cols = cuda.local.array(CELL, int64)
    for first_row in range(top, bottom, (cells >> across_bits) * height):
        for first_col in range(left, right, across * CELL):
            row, col = first_row + (cell >> across_bits) * height, first_col + (cell & (across - 1))
            for index in range(SUMS):
                sums[index] = real(0)
            # A cell that overhangs the window repeats its edge, so the loop needs no tests.
            for index in range(CELL):
                rows[index] = a_start + min(row + index, bottom - 1) * a[1]
                cols[index] = b_start + min(col + index * across, right - 1) * b[2]
            k = part if row < bottom and col < right else depth
            while k + (IN_FLIGHT - 1) * slices < depth:
                for step in range(IN_FLIGHT):
                    _accumulate(sums, height, a, rows, b, cols, k + step * slices)
                k += IN_FLIGHT * slices
            while k < depth:
                _accumulate(sums, height, a, rows, b, cols, k)
                k += slices

            for index in range(height * CELL):
                shared[index * plane + part * (cells + 1) + cell] = sums[index]
            cuda.syncthreads()
            for element in range(thread, height * CELL * cells, threads):
                index, owner = divided(element, cells)
                row = first_row + (owner >> across_bits) * height + index // CELL
                col = first_col + (owner & (across - 1)) + index % CELL * across
                if row < bottom and col < right:
                    total = load(bias, 0, col) if has_bias else real(0)
                    for other in range(slices):
                        total += shared[index * plane + other * (cells + 1) + owner]
                    out[0][out_start + row * out[1] + col * out[2]] = total
            cuda.syncthreads()


@routine
def product(
    window: Window,
    shared: Any,
    real: Any,
    layout: Layout,
    depth: int,
    a: Matrix,
    b: Matrix,
    bias: Matrix,
    has_bias: bool,
    out: Matrix,
) -> None:
    """out = a @ b + bias"""
    _product(window, shared, real, layout, depth, a, b, bias, has_bias, out, (0, 0, 0))


@routine
def stacked_product(
    window: Window,
    shared: Any,
    real: Any,
    layout: Layout,
    depth: int,
    a: Matrix,
    b: Matrix,
    out: Matrix,
    rows: int,
    inner: int,
    outer_strides: tuple[int, int, int],
    inner_strides: tuple[int, int, int],
) -> None:
    """out[i, j] = a[i, j] @ b[i, j], for j under `inner`. The window's rows run through the stack.

    The strides are those of a, b and out.
    """
    top, bottom, left, right, lane_bits = window
    first, _ = divided(top, rows)
    last, _ = divided(bottom - 1, rows)
    for entry in range(first, last + 1):
        i, j = divided(entry, inner)
        starts = (
            i * outer_strides[0] + j * inner_strides[0],
            i * outer_strides[1] + j * inner_strides[1],
            i * outer_strides[2] + j * inner_strides[2],
        )
        part = max(top - entry * rows, 0), min(bottom - entry * rows, rows), left, right, lane_bits
        _product(part, shared, real, layout, depth, a, b, b, False, out, starts)
