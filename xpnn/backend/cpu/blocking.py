"""How a product is cut up: among threads, and into blocks that fit the caches."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xpnn.backend.cpu.addresses import offsets
from xpnn.backend.cpu.caches import FIRST_CACHE_BYTES, SECOND_CACHE_BYTES
from xpnn.backend.cpu.tasks import split
from xpnn.backend.operations import LONGEST_CHAIN, PRODUCT_RUN, Matmul, Product
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.program import Memory
from xpnn_kernels.cpu.records import (
    BLOCK_ROWS,
    CACHE_LINE,
    MASK_BITS,
    MOST_SKIPPING_VECTORS,
    SKIPPING_VECTORS,
)
from xpnn_kernels.cpu.target import host

B_BLOCK_BYTES = min(SECOND_CACHE_BYTES // 2, 512 * 1024)  # with room for a and the result
A_BLOCK_BYTES = FIRST_CACHE_BYTES * 5 // 8  # with room for a panel of b
ROWS_TO_REPAY_PACKING = 24
CROWDING_STRIDE_BYTES = 512
FAR_STRIDE_BYTES = 2048
LEAST_ROUNDED_SIZE = 32
LEAST_SHARED_VECTOR_WORK = 32768

# Rough costs in cycles, only for comparing ways to split a product.
LINE_FROM_ANOTHER_CORE = 8
LINE_WRITTEN_BY_TWO_CORES = 100
EXTRA_WAITS = 2000


def grid(product: Product, parts: int, outputs: int = 1) -> list[tuple[slice, slice]]:
    """Split by rows, unless splitting columns too saves more traffic than it costs.

    `outputs` counts the arrays written. Where their rows are ragged, threads task cache lines.
    """
    (rows, cols), depth = product.out.shape, product.depth
    size = product.out.dtype.itemsize
    line, lanes = CACHE_LINE // size, host().lanes(product.out.dtype)

    def cost(col_parts: int) -> float:
        height = -(-rows // (parts // col_parts))
        width = -(-cols // (line * col_parts)) * line
        arithmetic = depth * height * width / (2 * lanes)
        is_cached = product.repeats_b and depth * width <= B_BLOCK_BYTES // size and height >= 3
        traffic = depth * (height + (0 if is_cached else width)) / line * LINE_FROM_ANOTHER_CORE
        shared_lines = 2 * height * outputs if cols % line else 0
        splitting = EXTRA_WAITS + shared_lines * LINE_WRITTEN_BY_TWO_CORES
        return arithmetic + traffic + (splitting if col_parts > 1 else 0)

    is_one_sample = rows == 1 or (depth == 1 and product.a.strides[-1] != 1)
    if is_one_sample and product.work < LEAST_SHARED_VECTOR_WORK:
        parts = 1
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
    # These two are decided for the whole product, so that the split does not change its bits.
    is_one_row: bool
    in_pairs: bool
    row_table: int = 0
    """If not 0, a table that an earlier call fills with the address of each row."""

    @classmethod
    def of(
        cls,
        a: Tensor,
        rows: slice = slice(None),
        depth: slice = slice(None),
        in_pairs: bool = False,
    ) -> "Left":
        """A part of a matrix, or of a tensor whose first half of axes are rows."""
        is_one_row = a.ndim == 2 and a.shape[0] == 1
        if a.ndim == 2:
            a = a[rows, depth]
            rows = depth = slice(None)
        half = a.ndim // 2
        tables = offsets(a, slice(half))[rows], offsets(a, slice(half, None))[depth]
        return cls(a, *tables, is_one_row, in_pairs)

    @property
    def touched(self) -> Tensor:
        size = self.corner.dtype.itemsize
        first, last = (int(pick(self.rows) + pick(self.cols)) // size for pick in (np.min, np.max))
        offset = self.corner.offset + first
        return replace(self.corner, shape=(last - first + 1,), strides=(1,), offset=offset)


def _is_awkward(stride_bytes: int) -> bool:
    """Whether rows this far apart crowd into a few cache sets, or outrun the prefetcher."""
    return stride_bytes % CROWDING_STRIDE_BYTES == 0 or stride_bytes >= FAR_STRIDE_BYTES


def repays_rounding(product: Product) -> bool:
    """Whether bfloat16's faster arithmetic outweighs packing both operands."""
    return (
        product.may_round
        and product.a.ndim == 2
        and min(*product.out.shape, product.depth) >= LEAST_ROUNDED_SIZE
    )


def may_skip(product: Product) -> bool:
    """A narrower product has too few sums a row to hide their latency."""
    cols, lanes = product.out.shape[-1], host().lanes(product.out.dtype)
    return isinstance(product, Matmul) and not product.repeats_b and cols > 3 * lanes


def most_nonzero(rows: int, b: Tensor, trusts_b: bool) -> int:
    """Of every 64 elements of a, the most that may be nonzero for skipping the rest to pay.

    The costs are in cycles for one row, one mask and one panel.
    """
    depth, cols = b.shape
    vectors = -(-cols // host().lanes(b.dtype))
    width = vectors / (1 if vectors <= MOST_SKIPPING_VECTORS else -(-vectors // SKIPPING_VECTORS))
    terms = depth / -(-depth // MASK_BITS)
    dense = terms * width * 0.54
    passes = (not _is_one_panel(b)) + (not trusts_b)  # over b: to pack it, and to look for NaN
    fixed = 30 + passes * terms * width / rows
    each = max(3.0, width * (0.66 if host().is_x86 else 1.0))
    return int(MASK_BITS * (dense - fixed) / (each * terms))


def _is_one_panel(b: Tensor) -> bool:
    """Whether it already lies as the skipping kernel would pack it."""
    cols, lanes = b.shape[1], host().lanes(b.dtype)
    return b.is_contiguous and cols % lanes == 0 and cols <= MOST_SKIPPING_VECTORS * lanes


def blocks(
    a: Left,
    b: Tensor,
    part: int,
    memory: Memory,
    whole: tuple[str, ...] = (),
    keeps_b: bool = False,
    skips: bool = False,
) -> dict[str, int]:
    """The fields of a `MATMUL` record that set its blocks. `whole` names sizes not to cut."""
    (depth, cols), size, target = b.shape, b.dtype.itemsize, host()
    lanes, group = target.lanes(b.dtype), 2 if a.in_pairs else 1
    panel, unit = target.tile_vectors * lanes, lanes * group
    if skips:
        panel = (
            SKIPPING_VECTORS * lanes
            if cols > MOST_SKIPPING_VECTORS * lanes
            else cols + -cols % lanes
        )
    is_in_runs = depth > LONGEST_CHAIN and "depth" not in whole
    block_depth = PRODUCT_RUN if is_in_runs else depth + -depth % unit
    is_transposed = a.corner.ndim == 2 and not is_row_major(a.corner)
    if is_transposed and depth > PRODUCT_RUN and not (is_in_runs or skips or a.in_pairs or whole):
        # Each tile uses a part of each line of a, so the block must stay in the first-level cache.
        block_depth = _even_block(depth, A_BLOCK_BYTES // (BLOCK_ROWS * size), unit)
    depth_bytes = block_depth // group * size
    most_cols = B_BLOCK_BYTES // max(depth_bytes, 2 * BLOCK_ROWS * size)
    block_cols = _even_block(cols, cols + panel if "cols" in whole else most_cols, panel)
    fields = {"block_cols": block_cols, "block_depth": block_depth}
    if is_in_runs:
        fields["totals"] = memory.totals(part, len(a.rows) * min(block_cols, cols))
    if skips:
        fields["masks"] = memory.scratch(
            part, "masks", -(-block_depth // MASK_BITS) * BLOCK_ROWS * 8
        )
    if keeps_b:
        count, stride = -(-cols // block_cols) * -(-depth // block_depth), depth_bytes * block_cols
        fields["packed_b"], fields["b_is_packed"] = memory.kept((part, b, group), count * stride)
        fields["packed_b_stride"] = stride
    elif not _is_one_panel(b) if skips else _repays_packing(a, b):
        fields["packed_b"] = memory.scratch(part, "b", depth_bytes * block_cols)

    rows, along, strides = a.rows, a.cols, a.corner.strides
    if a.in_pairs or (is_transposed and _is_awkward(strides[1] * size)):
        line = depth_bytes + CACHE_LINE
        fields["packed_a"] = memory.scratch(part, "a", line * BLOCK_ROWS)
        down, across = (size, BLOCK_ROWS * size) if is_transposed else (line, size)
        rows, along = np.arange(BLOCK_ROWS) * down, np.arange(block_depth) * across
    return fields | {"a_rows": a.row_table or memory.table(rows), "a_cols": memory.table(along)}


def _repays_packing(a: Left, b: Tensor) -> bool:
    size, target = b.dtype.itemsize, host()
    return bool(
        a.in_pairs
        or not is_row_major(b)
        or (b.shape[1] % target.lanes(b.dtype) and not target.has_mask_registers)
        or (len(a.rows) >= ROWS_TO_REPAY_PACKING and _is_awkward(b.strides[0] * size))
    )
