"""Matrix products too small to be worth a launch of their own.

The operands are read straight through the cache, with no staging, and a window of few elements is
kept busy by cutting the depth into slices. Each thread reads squares of CELL x CELL elements along
whichever axis is contiguous, so that four loads share one address, or are one instruction.

A *line* is a row of a, or a column of b.
"""

from typing import Any, TypeAlias

from numpy import int32, int64

from xpnn_kernels.cuda.blocks import Matrix, Window, divided, load, within
from xpnn_kernels.cuda.compiler import cuda, routine
from xpnn_kernels.cuda.layout import CELL, PLANE_PADDING
from xpnn_kernels.cuda.pointers import advanced, load_four, load_one, load_two

SQUARE = CELL * CELL

Layout: TypeAlias = tuple[int, int, int, int, int, int]
"""The fields of `layout.Cells`; whether the depth is not a multiple of CELL; and CELL times the
slices. Only the last is hidden from the compiler, which would else unroll the loop until it spills.
"""

Operand: TypeAlias = tuple[Any, int, int, int, int]
"""A pointer; the strides from line to line and along the depth; whether it is read along the
depth, and not across the lines; and how many elements one load may take."""

Place: TypeAlias = tuple[Any, Any, Any]
"""Where a thread has got to in a and in b, and how much of the depth lies beyond."""


@routine
def _narrow(stride: int) -> Any:
    """Addresses take fewer instructions if the compiler knows that a stride fits in 32 bits."""
    return int64(int32(stride))


@routine
def _read_run(
    into: Any, place: int, gap: int, pointer: Any, count: int, stride: int, vector: int
) -> None:
    if vector == 4:
        four = load_four(pointer, 0)
        into[place], into[place + gap], into[place + 2 * gap], into[place + 3 * gap] = four
    elif vector == 2:
        for n in range(count >> 1):
            into[place + 2 * n * gap], into[place + (2 * n + 1) * gap] = load_two(pointer, 2 * n)
    else:
        for n in range(count):
            into[place + n * gap] = load_one(pointer, n * stride)[0]


@routine
def _read_square(into: Any, pointer: Any, operand: Operand, lines: int, last_line: int) -> None:
    """into[line * CELL + step]. Lines past the last repeat it, so that no load needs a test."""
    _, line_stride, depth_stride, along_depth, vector = operand
    if along_depth:
        for line in range(lines):
            _read_run(into, line * CELL, 1, pointer, CELL, depth_stride, vector)
            pointer = advanced(pointer, _narrow(line_stride if line < last_line else 0))
    else:
        for step in range(CELL):
            _read_run(into, step, CELL, pointer, lines, line_stride, vector)
            pointer = advanced(pointer, _narrow(depth_stride))


@routine
def _moved_back(first: int, size: int, end: int) -> int:
    """Where a cell begins that would overhang the end. It then overlaps its neighbour."""
    return max(min(first, end - size), 0)


@routine
def _add_squares(
    sums: Any, real: Any, layout: Layout, a: Operand, b: Operand, place: Place, last_row: int
) -> Place:
    """Add CELL steps of depth to a cell's sums, and move on past the other slices' steps."""
    height, width, _, slice_bits, _, hidden_jump = layout
    left, right, remaining = place
    lefts, rights = cuda.local.array(SQUARE, real), cuda.local.array(SQUARE, real)
    _read_square(lefts, left, a, height, last_row)
    _read_square(rights, right, b, width, CELL)
    for step in range(CELL):
        for r in range(height):
            for c in range(width):
                sums[r * CELL + c] += lefts[r * CELL + step] * rights[c * CELL + step]
    jump = CELL << slice_bits
    left, right = advanced(left, jump * _narrow(a[2])), advanced(right, jump * _narrow(b[2]))
    return left, right, int32(remaining - hidden_jump)


@routine
def _sum_slice(
    sums: Any, real: Any, layout: Layout, a: Operand, b: Operand, place: Place, last_row: int
) -> None:
    height, width, _, slice_bits, has_tail, _ = layout
    if height == 1:  # one row mostly waits for memory, so it asks for twice as much at once
        while place[2] >= CELL + (CELL << slice_bits):
            place = _add_squares(sums, real, layout, a, b, place, last_row)
            place = _add_squares(sums, real, layout, a, b, place, last_row)
        if place[2] >= CELL:
            place = _add_squares(sums, real, layout, a, b, place, last_row)
    else:
        while place[2] >= CELL:
            place = _add_squares(sums, real, layout, a, b, place, last_row)
    left, right, rest = place
    for step in range(CELL - 1 if has_tail else 0):
        if step < rest:
            for r in range(height):
                (factor,) = load_one(left, min(r, last_row) * a[1] + step * a[2])
                for c in range(width):
                    sums[r * CELL + c] += factor * load_one(right, c * b[1] + step * b[2])[0]


@routine
def _product(
    window: Window,
    shared: Any,
    real: Any,
    layout: Layout,
    depth: int,
    a: Operand,
    b: Operand,
    bias: Matrix,
    has_bias: bool,
    out: Matrix,
    starts: tuple[int, int, int],
) -> None:
    top, bottom, left, right, _, threads = window
    height, width, across_bits, slice_bits, _, _ = layout
    thread = cuda.threadIdx.x
    slices, cells, across = 1 << slice_bits, threads >> slice_bits, 1 << across_bits
    # Neighbouring threads must read neighbouring elements of b.
    if b[3]:
        cell, part = thread >> slice_bits, thread & (slices - 1)
    else:
        part, cell = divided(thread, cells)
    plane = threads + PLANE_PADDING

    sums = cuda.local.array(SQUARE, real)
    for first_row in range(top, bottom, (cells >> across_bits) * height):
        for first_col in range(left, right, across * width):
            row = first_row + (cell >> across_bits) * height
            col = first_col + (cell & (across - 1)) * width
            for index in range(SQUARE):
                sums[index] = real(0)
            if row < bottom and col < right:
                # The rows above may be another block's work, if a is read along the depth.
                row = row if a[3] else _moved_back(row, height, bottom)
                col, k = _moved_back(col, width, right), part * CELL
                place = (
                    advanced(a[0], starts[0] + row * a[1] + k * a[2]),
                    advanced(b[0], starts[1] + col * b[1] + k * b[2]),
                    int32(depth - k),
                )
                _sum_slice(sums, real, layout, a, b, place, bottom - 1 - row if a[3] else CELL)

            for r in range(height):
                for c in range(width):
                    shared[(r * CELL + c) * plane + part * (cells + 1) + cell] = sums[r * CELL + c]
            cuda.syncthreads()
            for element in range(thread, height * cells * width, threads):
                rest, c = divided(element, width)
                r, owner = divided(rest, cells)
                own_row = first_row + (owner >> across_bits) * height
                own_col = first_col + (owner & (across - 1)) * width
                row = (own_row if a[3] else _moved_back(own_row, height, bottom)) + r
                col = _moved_back(own_col, width, right) + c
                if own_row <= row < bottom and own_col <= col < right:
                    total = load(bias, 0, col) if has_bias else real(0)
                    for other in range(slices):
                        total += shared[(r * CELL + c) * plane + other * (cells + 1) + owner]
                    out[0][starts[2] + row * out[1] + col * out[2]] = total
            cuda.syncthreads()


@routine
def product(
    window: Window,
    shared: Any,
    real: Any,
    layout: Layout,
    depth: int,
    a: Operand,
    b: Operand,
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
    a: Operand,
    b: Operand,
    out: Matrix,
    rows: int,
    inner: int,
    outer_strides: tuple[int, int, int],
    inner_strides: tuple[int, int, int],
) -> None:
    """out[i, j] = a[i, j] @ b[i, j], for j under `inner`. The window's rows run through the stack.

    The strides are those of a, b and out.
    """
    top, bottom = window[0], window[1]
    first, _ = divided(top, rows)
    last, _ = divided(bottom - 1, rows)
    for entry in range(first, last + 1):
        i, j = divided(entry, inner)
        starts = (
            i * outer_strides[0] + j * inner_strides[0],
            i * outer_strides[1] + j * inner_strides[1],
            i * outer_strides[2] + j * inner_strides[2],
        )
        part = within(window, max(top - entry * rows, 0), min(bottom - entry * rows, rows))
        _product(part, shared, real, layout, depth, a, b, out, False, out, starts)
