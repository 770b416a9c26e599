"""Matrix products: small ones as stages of our own kernels, and large ones for cuBLAS."""

from dataclasses import dataclass
from typing import NamedTuple

from xpnn.backend.cuda.stages import (
    BLOCKS_TO_FILL,
    Access,
    Cut,
    Reach,
    Stage,
    Task,
    Tile,
    Tuning,
    matrix,
)
from xpnn.backend.operations import Map, Operation
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda.kernel import Argument, Fixed
from xpnn_kernels.cuda.layout import bits_for, cells_for, product_scratch
from xpnn_kernels.formulas import arithmetic

_LARGEST_INT = 2**31 - 1  # cuBLAS takes sizes as C ints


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
    accesses = [Access(a, Reach.ALL), Access(b, Reach.ALL), Access(out, Reach.ALL, writes=True)]
    return Gemm(accesses, a, b, out)


def _is_for_cublas(a: Tensor, b: Tensor, out: Tensor, tuning: Tuning) -> bool:
    depth, result = a.shape[-1], stored(out)
    is_large = out.size * depth > tuning.most_own_work or depth > tuning.most_own_depth
    return (
        is_large and None not in (stored(a), stored(b)) and bool(result and not result.by_columns)
    )


def _layout(tile: Tile, shape: tuple[int, ...], b: Tensor, tuning: Tuning) -> Argument:
    rows, cols = map(min, tile, shape)
    height, *bits = cells_for(rows, cols, b.shape[-2], tuning.threads)
    return Fixed(height), *bits, Fixed(int(b.strides[-2] < b.strides[-1]))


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
    if _is_for_cublas(a, b, out, tuning):
        # As a map, the bias can join the activation that follows.
        return [_gemm(a, b, out), *([Map(arithmetic.add, (out, bias), (), (out,))] if bias else [])]
    (rows, depth), cols = a.shape, b.shape[1]
    accesses = [Access(a, Reach.ROWS), Access(b, Reach.ALL), Access(out, Reach.WINDOW, writes=True)]
    accesses += [Access(bias, Reach.ALL)] if bias else []

    cuts: dict[Cut, Tile | None] = {Cut.TILES: _tile(rows, cols, depth)}
    if b.size <= tuning.most_chained_weights:
        by_rows: dict[Cut, Tile | None] = {Cut.ROWS: (_rows_a_block(rows), cols)}
        # A batch's rows can go on through the next layer. A weight's gradient has no such future.
        is_batch = a.buffer.is_temporary and a.strides[1] == 1 and a.strides[0] >= depth
        cuts = by_rows | cuts if is_batch else cuts | by_rows

    def arguments(tile: Tile) -> tuple[Argument, ...]:
        operands = matrix(a), matrix(b), matrix(bias or b), Fixed(bias is not None), matrix(out)
        return _layout(tile, out.shape, b, tuning), depth, *operands

    scratch = product_scratch(tuning.threads)
    return [Stage(accesses, "products.product", (rows, cols), arguments, cuts, scratch)]


def stacked_product(a: Tensor, b: Tensor, out: Tensor, tuning: Tuning) -> list[Task]:
    """For stacks along two axes. cuBLAS takes only one, so it is called for each of the shorter."""
    outer, inner, rows, cols = out.shape
    if _is_for_cublas(a, b, out, tuning):
        stacks = [one if outer <= inner else one.transpose(1, 0, 2, 3) for one in (a, b, out)]
        return [_gemm(*(one[index] for one in stacks)) for index in range(min(outer, inner))]

    def access(tensor: Tensor, writes: bool) -> Access:
        if tensor.is_contiguous:
            return Access(tensor.reshape(-1, tensor.shape[-1]), Reach.ROWS, writes)
        return Access(tensor, Reach.ALL, writes)

    def arguments(tile: Tile) -> tuple[Argument, ...]:
        strides = (tuple(one.strides[axis] for one in (a, b, out)) for axis in (0, 1))
        layout = _layout(tile, (rows, cols), b, tuning)
        return layout, a.shape[-1], *map(matrix, (a, b, out)), rows, inner, *strides

    accesses = [access(a, False), Access(b, Reach.ALL), access(out, True)]
    shape, tile = (outer * inner * rows, cols), (min(rows, 32), cols)
    scratch = product_scratch(tuning.threads)
    return [
        Stage(accesses, "products.stacked_product", shape, arguments, {Cut.ROWS: tile}, scratch)
    ]
