"""Matrix products: small ones as stages of our own kernels, and large ones for cuBLAS."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from xpnn.backend.cuda.copies import copy
from xpnn.backend.cuda.stages import (
    BLOCKS_TO_FILL,
    Access,
    Cut,
    Reach,
    Stage,
    Task,
    Tile,
    Tuning,
    address_of,
    matrix,
    pointer,
)
from xpnn.backend.operations import Map, Operation
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda.kernel import Argument, Fixed
from xpnn_kernels.cuda.layout import CELL, bits_for, cells_for, product_scratch
from xpnn_kernels.formulas import arithmetic

_LARGEST_INT = 2**31 - 1  # cuBLAS takes sizes as C ints, and our kernels strides
_WIDEST_LOAD = 16  # bytes


class Stored(NamedTuple):
    """How a matrix lies in memory."""

    by_columns: bool
    leading: int
    """From one row to the next, or one column if it lies by columns."""


def stored(tensor: Tensor) -> Stored | None:
    """Of its last two axes. None if cuBLAS cannot read such a matrix."""
    (rows, cols), (row_stride, col_stride) = tensor.shape[-2:], tensor.strides[-2:]
    if max(rows, cols, row_stride, col_stride) > _LARGEST_INT:
        return None
    if (cols == 1 or col_stride == 1) and (rows == 1 or row_stride >= cols):
        return Stored(False, row_stride if rows > 1 else cols)
    if (rows == 1 or row_stride == 1) and (cols == 1 or col_stride >= rows):
        return Stored(True, col_stride if cols > 1 else rows)
    return None


@dataclass(eq=False)
class Gemm(Task):
    """out = a @ b by cuBLAS, for matrices or stacks along one axis. `out` lies by rows."""

    a: Tensor
    b: Tensor
    out: Tensor


def _gemm(a: Tensor, b: Tensor, out: Tensor) -> Gemm:
    if (form := stored(out)) and form.by_columns:
        a, b, out = map(_turned, (b, a, out))
    accesses = [Access(a, Reach.ALL), Access(b, Reach.ALL), Access(out, Reach.ALL, writes=True)]
    return Gemm(accesses, a, b, out)


def _turned(tensor: Tensor) -> Tensor:
    return tensor.transpose(*range(tensor.ndim - 2), -1, -2)


def _is_for_cublas(a: Tensor, b: Tensor, out: Tensor, calls: int, tuning: Tuning) -> bool:
    depth = a.shape[-1]
    is_large = out.size * depth > calls * tuning.most_own_work or depth > tuning.most_own_depth
    return is_large or max(map(abs, a.strides[-2:] + b.strides[-2:])) > _LARGEST_INT


def _by_cublas(a: Tensor, b: Tensor, out: Tensor, tuning: Tuning) -> list[Task]:
    """It takes a stack along one axis. Of two, it is called for each place along the shorter.

    A matrix that it cannot read where it lies, such as one with a repeated row, is copied.
    """
    given = a, b, out
    a, b, out = (x if stored(x) else Tensor.temporary(x.shape, x.dtype) for x in given)
    tasks: list[Task] = [
        copy(old, new, tuning) for old, new in zip(given, (a, b), strict=False) if new is not old
    ]
    if out.ndim == 2:
        tasks.append(_gemm(a, b, out))
    else:
        outer, inner = out.shape[:2]
        stacks = [one if outer <= inner else one.transpose(1, 0, 2, 3) for one in (a, b, out)]
        tasks += [_gemm(*(one[index] for one in stacks)) for index in range(min(outer, inner))]
    return tasks if out is given[2] else [*tasks, copy(out, given[2], tuning)]


def _is_read_along_depth(lines: Tensor) -> bool:
    """Its last two axes are the lines and the depth."""
    return lines.shape[-2] == 1 or lines.strides[-1] == 1 or lines.strides[-2] != 1


def _operand(lines: Tensor, cell: int, tile: int, fixes_strides: bool) -> Argument:
    """Its loads are as wide as they can be while every one of them stays aligned."""
    *stack, line_stride, depth_stride = (
        stride if size > 1 else 0 for size, stride in zip(lines.shape, lines.strides, strict=True)
    )
    storage, size = lines.buffer.storage, lines.dtype.itemsize
    start = lines.offset + (0 if storage is None else address_of(storage) // size)
    vector = math.gcd(_WIDEST_LOAD // size, start, lines.step_stride, *stack)
    if along_depth := _is_read_along_depth(lines):
        vector = math.gcd(vector, line_stride) if depth_stride == 1 else 1
    else:
        vector = math.gcd(vector, depth_stride, lines.shape[-2], cell, tile)
    strides = (Fixed(s) if fixes_strides or s == 1 else s for s in (line_stride, depth_stride))
    return pointer(lines), *strides, Fixed(int(along_depth)), Fixed(vector)


def _operands(a: Tensor, b: Tensor, tile: Tile, tuning: Tuning) -> tuple[Argument, ...]:
    """The layout, the depth, a and b.

    One row has too few multiply-adds to hide the arithmetic of addresses, so b's strides go into
    the kernel's source. They are a layer's widths. Those of a stack may change with each batch.
    """
    (rows, depth), cols = a.shape[-2:], b.shape[-1]
    cells = cells_for(min(tile[0], rows), min(tile[1], cols), depth, tuning.threads)
    is_low = cells.height == 1 and a.ndim == 2
    return (
        (*map(Fixed, cells), Fixed(int(depth % CELL > 0)), CELL << cells.slice_bits),
        Fixed(depth) if depth < CELL else depth,
        _operand(a, cells.height, tile[0], False),
        _operand(_turned(b), cells.width, tile[1], is_low),
    )


def _reach(a: Tensor) -> Reach:
    """Read across its rows, a cell at the edge may take in those of the window above."""
    return Reach.ROWS if _is_read_along_depth(a) else Reach.ALL


def _rows_a_block(rows: int) -> int:
    """Each block reads all the weights, so beyond a few blocks they take two rows or more."""
    return (
        1
        if rows <= BLOCKS_TO_FILL // 2
        else min(max(1 << bits_for(-(-rows // BLOCKS_TO_FILL)), 2), 32)
    )


def _tile(rows: int, cols: int, depth: int) -> Tile:
    """Square tiles load the least. They shrink while that puts idle multiprocessors to work."""
    height, width = min(1 << bits_for(rows), 32), min(1 << bits_for(cols), 64)
    while height * width * depth > 1 << 14 and (height > 4 or width > 16):
        if -(-rows // height) * -(-cols // width) >= BLOCKS_TO_FILL // 2:
            break
        if width > max(height, 16) or height <= 4:
            width //= 2
        else:
            height //= 2
    return height, width


def product(
    a: Tensor, b: Tensor, bias: Tensor | None, out: Tensor, tuning: Tuning
) -> list[Task | Operation]:
    if _is_for_cublas(a, b, out, 1, tuning):
        # As a map, the bias can join the activation that follows.
        addition = [Map(arithmetic.add, (out, bias), (), (out,))] if bias else []
        return [*_by_cublas(a, b, out, tuning), *addition]
    (rows, depth), cols = a.shape, b.shape[1]
    accesses = [Access(a, _reach(a)), Access(b, Reach.ALL), Access(out, Reach.WINDOW, writes=True)]
    accesses += [Access(bias, Reach.ALL)] if bias else []

    cuts: dict[Cut, Tile | None] = {Cut.TILES: _tile(rows, cols, depth)}
    if b.size <= tuning.most_chained_weights:
        by_rows: dict[Cut, Tile | None] = {Cut.ROWS: (_rows_a_block(rows), cols)}
        # A batch's rows can go on through the next layer. A weight's gradient has no such future.
        is_batch = a.buffer.is_temporary and a.strides[1] == 1 and a.strides[0] >= depth
        cuts = by_rows | cuts if is_batch else cuts | by_rows

    def arguments(tile: Tile) -> tuple[Argument, ...]:
        rest = matrix(bias or out), Fixed(bias is not None), matrix(out)
        return *_operands(a, b, tile, tuning), *rest

    scratch = product_scratch(tuning.threads)
    return [Stage(accesses, "products.product", (rows, cols), arguments, cuts, scratch)]


def stacked_product(a: Tensor, b: Tensor, out: Tensor, tuning: Tuning) -> list[Task]:
    """For stacks along two axes."""
    outer, inner, rows, cols = out.shape
    if _is_for_cublas(a, b, out, min(outer, inner), tuning):
        return _by_cublas(a, b, out, tuning)

    def access(tensor: Tensor, writes: bool) -> Access:
        if tensor.is_contiguous:
            return Access(tensor.reshape(-1, tensor.shape[-1]), Reach.ROWS, writes)
        return Access(tensor, Reach.ALL, writes)

    def arguments(tile: Tile) -> tuple[Argument, ...]:
        strides = (tuple(one.strides[axis] for one in (a, b, out)) for axis in (0, 1))
        return *_operands(a, b, tile, tuning), matrix(out), rows, inner, *strides

    accesses = [access(a, False), Access(b, Reach.ALL), access(out, True)]
    shape, tile = (outer * inner * rows, cols), (min(rows, 32), cols)
    scratch = product_scratch(tuning.threads)
    return [
        Stage(accesses, "products.stacked_product", shape, arguments, {Cut.ROWS: tile}, scratch)
    ]
