"""Kernel calls for matrix products: who takes which part, and in what blocks."""

from typing import NamedTuple

import numpy as np

from xpnn.backend.cpu.maps import formula_kernel, map_share, matrix
from xpnn.backend.cpu.work import Share, split
from xpnn.backend.fusion import FusedMatmul
from xpnn.backend.operations import Matmul
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.library import is_cached, kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import CACHE_LINE, MATMUL, RANK_ONE_UPDATE
from xpnn_kernels.cpu.target import host
from xpnn_kernels.formulas import updates

B_BLOCK_BYTES = 384 * 1024  # leaves room for a and the result in the second-level cache
MAX_DEPTH = 1024
BLOCK_ROWS = 48  # whole tiles, and whole cache lines of a transposed a
ROWS_TO_REPAY_PACKING = 24
FAR_STRIDE_BYTES = 1024

# Rough costs in cycles, only for comparing ways to split a product.
LINE_FROM_ANOTHER_CORE = 8
EXTRA_WAITS = 2000


class Kernels(NamedTuple):
    matmul: int
    row_times_matrix: int
    row_times_transpose: int
    rank_one_update: int


def _kernels(tensor: Tensor) -> Kernels:
    """All of them at once, so that a new shape never finds one missing."""
    names = Kernels._fields
    return Kernels(
        *(kernel("matmul" if n == "matmul" else "matvec", n, tensor.dtype) for n in names)
    )


def are_compiled(dtype: np.dtype) -> bool:
    """Whether the slowest kernel to compile is to be had at once."""
    return is_cached("matmul", "matmul", dtype)


def _grid(product: Matmul, parts: int) -> list[tuple[slice, slice]]:
    """Split by rows, unless splitting columns too saves more traffic than its waits cost."""
    (rows, depth), cols = product.a.shape, product.out.shape[1]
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


def _is_row_major(tensor: Tensor) -> bool:
    return tensor.shape[1] == 1 or tensor.strides[1] == 1


def _blocking(a: Tensor, b: Tensor, part: int, memory: Memory) -> dict[str, int]:
    (rows, depth), cols, size = a.shape, b.shape[1], a.dtype.itemsize
    target = host()
    lanes = target.lanes(a.dtype)
    block_depth = _even_block(depth, MAX_DEPTH, lanes)
    block_cols = _even_block(
        cols, B_BLOCK_BYTES // (block_depth * size), target.tile_vectors * lanes
    )
    fields = {"block_rows": BLOCK_ROWS, "block_cols": block_cols, "block_depth": block_depth}
    if (
        not _is_row_major(b)
        or (cols % lanes and not target.has_mask_registers)
        or (
            rows >= ROWS_TO_REPAY_PACKING
            and b.strides[0] * size > target.tile_vectors * target.vector_bytes
        )
    ):
        fields["packed_b"] = memory.scratch(part, "b", block_depth * block_cols * size)
    if not _is_row_major(a) and a.strides[0] == 1 and a.strides[1] * size >= FAR_STRIDE_BYTES:
        fields["packed_a"] = memory.scratch(part, "a", block_depth * BLOCK_ROWS * size)
    return fields


def _share(op: Matmul | FusedMatmul, part: int, rows: slice, cols: slice, memory: Memory) -> Share:
    product = op.product if isinstance(op, FusedMatmul) else op
    a, b, out = product.a[rows], product.b[:, cols], product.out[rows, cols]
    (height, depth), width, size = a.shape, b.shape[1], out.dtype.itemsize
    assert all(_is_row_major(tensor) or _is_row_major(tensor.T) for tensor in (a, b))
    reads, writes = [a, b], [out]
    fields: dict[str, object] = {"rows": height, "cols": width, "depth": depth}
    if product.bias is not None:
        reads.append(product.bias[:, cols])
        fields["bias"] = matrix(reads[-1])[0]

    kernels, one_row = _kernels(out), product.a.shape[0] == 1
    strip_elements = width
    if one_row and _is_row_major(product.b):
        function = kernels.row_times_matrix
        fields["packed_a"] = memory.scratch(part, "a", 8 * depth)
    elif one_row and _is_row_major(a) and product.bias is None:
        function = kernels.row_times_transpose
    else:
        function = kernels.matmul
        fields |= (blocks := _blocking(a, b, part, memory))
        # Partial sums have to last from one block of depth to the next.
        one_pass = blocks["block_depth"] >= depth
        strip_elements = BLOCK_ROWS * blocks["block_cols"] if one_pass else 0

    if isinstance(op, FusedMatmul):
        epilogue = map_share(op.epilogue, part, rows, cols, memory)
        position = op.epilogue.inputs.index(product.out)
        fields |= {"epilogue": tuple(epilogue.call), "product_operand": position}
        reads += epilogue.reads
        writes += epilogue.writes
        if strip_elements and not op.stores_product:
            fields["strip"] = memory.scratch(part, "strip", strip_elements * size)
    record = memory.record(MATMUL, a=matrix(a), b=matrix(b), out=matrix(out), **fields)
    return Share(part, Call(function, record), reads, writes)


def _is_rank_one_update(op: FusedMatmul) -> bool:
    product, update = op.product, op.epilogue
    return (
        update.formula is updates.sgd
        and update.inputs == (product.out, *update.outputs)
        and update.per_row[0].size == 1
        and product.a.shape[1] == 1
        and _is_row_major(product.b)
        and product.bias is None
        and not op.stores_product
    )


def _rank_one_share(op: FusedMatmul, part: int, rows: slice, cols: slice, memory: Memory) -> Share:
    formula_kernel(op.epilogue.trace)  # for any other batch size
    a, b = op.product.a[rows], op.product.b[:, cols]
    out, lr = op.epilogue.outputs[0][rows, cols], op.epilogue.per_row[0]
    record = memory.record(
        RANK_ONE_UPDATE,
        rows=out.shape[0],
        cols=out.shape[1],
        scratch=memory.scratch(part, "a", 8 * out.shape[0]),
        a=matrix(a),
        b=matrix(b),
        out=matrix(out),
        lr=matrix(lr),
    )
    return Share(part, Call(_kernels(out).rank_one_update, record), [a, b, lr], [out])


def product_shares(op: Matmul | FusedMatmul, parts: int, memory: Memory) -> list[Share]:
    grid = enumerate(_grid(op.product if isinstance(op, FusedMatmul) else op, parts))
    if isinstance(op, FusedMatmul) and _is_rank_one_update(op):
        return [_rank_one_share(op, part, *cell, memory) for part, cell in grid]
    return [_share(op, part, *cell, memory) for part, cell in grid]
