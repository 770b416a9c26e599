"""Kernel calls for the products of compressed sparse rows."""

from typing import Any

import numpy as np

from xpnn.backend.cpu.addresses import address, matrix
from xpnn.backend.cpu.products import epilogue_of, is_plain_descent
from xpnn.backend.cpu.tasks import Task, split
from xpnn.backend.fusion import FusedMatmul, product_of
from xpnn.backend.operations import LONGEST_CHAIN, PRODUCT_RUN, Product
from xpnn.backend.sparse import SparseMatmul
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory, address_of
from xpnn_kernels.cpu.records import BLOCK_ROWS, CURSOR, MATMUL, SPARSE_MATMUL

_BLOCK_BYTES = 16384  # of a gradient, which the first-level cache then holds
_TALLER_IF_UNREAD = 16


def _block_rows(op: Product | FusedMatmul, finishes_used_only: bool) -> int:
    """Each block of a gradient looks at every sample, so it has at least a row for each."""
    product = product_of(op)
    rows = max(product.depth, _BLOCK_BYTES // (product.out.shape[1] * product.out.dtype.itemsize))
    return min(rows * (_TALLER_IF_UNREAD if finishes_used_only else 1), product.out.shape[0])


def _task(op: Product | FusedMatmul, source: int, part: int, rows: slice, memory: Memory) -> Task:
    product = product_of(op)
    assert isinstance(product, SparseMatmul)
    b, out, is_transposed = product.b, product.out[rows], product.is_transposed
    (height, cols), size = out.shape, out.dtype.itemsize
    # Plain descent leaves a weight alone if its gradient is zero.
    used_only = is_transposed and isinstance(op, FusedMatmul) and is_plain_descent(op)
    block = _block_rows(op, used_only) if is_transposed else BLOCK_ROWS

    fields: dict[str, Any] = {"rows": height, "cols": cols, "depth": product.depth}
    epilogue, reads, writes = epilogue_of(op, part, rows, slice(0, cols), memory)
    if epilogue is not None:
        fields |= {"epilogue": tuple(epilogue.call), "product_operand": epilogue.operand}
        if not epilogue.stores_product:
            fields["strip"] = address_of(memory.allocate(block * cols, out.dtype))
    if product.bias is not None:
        fields["bias"] = address(product.bias)
        reads.append(product.bias)
    if product.depth > LONGEST_CHAIN:
        totals = memory.totals(part, cols * (block if is_transposed else 1))
        fields |= {"block_depth": PRODUCT_RUN, "totals": totals}
    dense = memory.record(MATMUL, a=(0, 0, 0, size), b=matrix(b), out=matrix(out), **fields)

    indices, own = product.indices if is_transposed else product.indices[rows], {}
    if is_transposed:
        own = {
            "first_col": rows.start,
            "block_rows": block,
            "finishes_used_only": used_only,
            "cursors": memory.scratch(part, "cursors", product.depth * CURSOR.itemsize),
            "tallies": address_of(memory.allocate(block, np.int64)),
            "used": memory.scratch(part, "used", 8 * block),
        }
    record = memory.record(
        SPARSE_MATMUL, product=dense, source=source, indices=matrix(indices), **own
    )
    name = "transposed_sparse_matmul" if is_transposed else "sparse_matmul"
    call = Call(kernel("sparse", name, out.dtype), record)
    return Task(part, call, [indices, b, *reads], [out, *writes])


def sparse_tasks(op: Product | FusedMatmul, source: int, parts: int, memory: Memory) -> list[Task]:
    """Threads take rows of the result. `source` is the address of the data's description."""
    slices = enumerate(split(product_of(op).out.shape[0], parts))
    return [_task(op, source, part, rows, memory) for part, rows in slices]
