"""How a product is cut up: among threads, and into blocks that fit the caches."""

from typing import NamedTuple

import numpy as np

from xpnn.backend.cpu.addresses import offsets
from xpnn.backend.cpu.work import split
from xpnn.backend.operations import Product
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.program import Memory
from xpnn_kernels.cpu.records import CACHE_LINE
from xpnn_kernels.cpu.target import host

B_BLOCK_BYTES = 384 * 1024  # leaves room for a and the result in the second-level cache
MAX_DEPTH = 1024
BLOCK_ROWS = 48  # whole tiles, and whole cache lines of a transposed a
ROWS_TO_REPAY_PACKING = 24
FAR_STRIDE_BYTES = 1024

# Rough costs in cycles, only for comparing ways to split a product.
LINE_FROM_ANOTHER_CORE = 8
EXTRA_WAITS = 2000


def grid(product: Product, parts: int) -> list[tuple[slice, slice]]:
    """Split by rows, unless splitting columns too saves more traffic than its waits cost."""
    (rows, cols), depth = product.out.shape, product.depth
    line, lanes = CACHE_LINE // product.out.dtype.itemsize, host().lanes(product.out.dtype)

    def cost(col_parts: int) -> float:
        height = -(-rows // (parts // col_parts))
        width = -(-cols // (line * col_parts)) * line
        arithmetic = depth * height * width / (2 * lanes)
        traffic = depth * (height + width) / line * LINE_FROM_ANOTHER_CORE
        return arithmetic + traffic + (EXTRA_WAITS if col_parts > 1 else 0)

    col_parts = min(range(1, parts + 1), key=cost)
    return [(r, c) for r in split(rows, parts // col_parts) for c in split(cols, col_parts, line)]


def _even_block(count: int, most: int, unit: int) -> int:
    """The block size that covers `count` in the fewest, most equal, blocks."""
    blocks = -(-count // max(most // unit * unit, unit))
    return -(-count // (blocks * unit)) * unit


def is_row_major(tensor: Tensor) -> bool:
    return tensor.shape[-1] == 1 or tensor.strides[-1] == 1


class Left(NamedTuple):
    """A product's left matrix: element (i, k) is at `corner`'s address + rows[i] + cols[k]."""

    corner: Tensor
    rows: np.ndarray
    cols: np.ndarray
    is_one_row: bool
    """Of the whole matrix, so that the split does not decide the order of sums."""

    @classmethod
    def of(cls, a: Tensor, rows: slice = slice(None), depth: slice = slice(None)) -> "Left":
        """A part of a matrix, or of a tensor whose first half of axes are rows."""
        is_one_row = a.ndim == 2 and a.shape[0] == 1
        if a.ndim == 2:
            a = a[rows, depth]
            rows = depth = slice(None)
        half = a.ndim // 2
        return cls(
            a, offsets(a, slice(half))[rows], offsets(a, slice(half, None))[depth], is_one_row
        )

    @property
    def touched(self) -> Tensor:
        size = self.corner.dtype.itemsize
        first, last = (int(pick(self.rows) + pick(self.cols)) // size for pick in (np.min, np.max))
        return Tensor(self.corner.buffer, (last - first + 1,), (1,), self.corner.offset + first)


def blocks(
    a: Left, b: Tensor, part: int, memory: Memory, whole: tuple[str, ...] = ()
) -> dict[str, int]:
    """The fields of a `MATMUL` record that set its blocks. `whole` names sizes not to cut."""
    (depth, cols), size, target = b.shape, b.dtype.itemsize, host()
    lanes = target.lanes(b.dtype)
    panel = target.tile_vectors * lanes
    block_depth = _even_block(depth, depth + lanes if "depth" in whole else MAX_DEPTH, lanes)
    most_cols = cols + panel if "cols" in whole else B_BLOCK_BYTES // (block_depth * size)
    block_cols = _even_block(cols, most_cols, panel)
    fields = {"block_rows": BLOCK_ROWS, "block_cols": block_cols, "block_depth": block_depth}
    if (
        not is_row_major(b)
        or (cols % lanes and not target.has_mask_registers)
        or (len(a.rows) >= ROWS_TO_REPAY_PACKING and b.strides[0] > panel)
    ):
        fields["packed_b"] = memory.scratch(part, "b", block_depth * block_cols * size)
    rows, along, corner = a.rows, a.cols, a.corner
    if (
        corner.ndim == 2
        and corner.strides[0] == 1
        and corner.strides[1] * size >= FAR_STRIDE_BYTES
        and depth > 1
    ):
        fields["packed_a"] = memory.scratch(part, "a", block_depth * BLOCK_ROWS * size)
        rows, along = np.arange(BLOCK_ROWS) * size, np.arange(block_depth) * BLOCK_ROWS * size
    return fields | {"a_rows": memory.table(rows), "a_cols": memory.table(along)}
