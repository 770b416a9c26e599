"""Multiplying compressed sparse rows as they are, at the cost of the values that they store."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xpnn.backend.arrays import is_sparse
from xpnn.backend.fusion import readers_of
from xpnn.backend.operations import Gather, Matmul, Operation, Product, Resolve, Source
from xpnn.backend.views import Value

MOST_STORED = 0.2
"""With a greater share of its values stored, a matrix is multiplied sooner as a dense one."""
_STORED_IN_A_ROW = 64  # a guess, for the count of threads


def is_sparse_enough(x: Any) -> bool:
    """For a SciPy matrix of compressed rows. The kernels' indices are int32."""
    rows, cols = x.shape
    return bool(len(x.data) <= MOST_STORED * rows * cols and max(len(x.data), rows, cols) < 2**31)


def is_mostly_zeros(x: Any, needs_gradient: bool) -> bool:
    """Whether products can take it as it is, and should."""
    is_fit = is_sparse(x) and x.indices.dtype == np.int32 and is_sparse_enough(x)
    return is_fit and (not needs_gradient or x.has_sorted_indices)


@dataclass(eq=False, kw_only=True)
class SparseMatmul(Product):
    """Its a is source[indices], or the transpose of that, and has no memory.

    As in SciPy, a zero that is not stored is not multiplied, even by NaN.
    """

    source: Source
    indices: Value
    is_transposed: bool

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.indices, *super().reads[1:]

    @property
    def work(self) -> int:
        stored = self.indices.size * min(_STORED_IN_A_ROW, int(MOST_STORED * self.source.cols))
        return self.out.size + 4 * stored * self.out.shape[1]

    def reference(self, array: Resolve) -> None:
        rows, b, out = self.source.data[array(self.indices)[:, 0]], array(self.b), array(self.out)
        out[...] = rows.T @ b.astype(np.float64) if self.is_transposed else rows @ b
        if self.bias is not None:
            out += array(self.bias)


def with_sparse_products(operations: list[Operation]) -> list[Operation]:
    """A gather that only products read is left unread, but is still in the list."""
    for gather in [op for op in operations if isinstance(op, Gather) and op.source.is_mostly_zeros]:
        if gather.source.dtype == gather.out.dtype:
            operations = [_instead_of(op, gather) for op in operations]
    return operations


def is_only_multiplied(x: Value, operations: list[Operation]) -> bool:
    """Whether compressed rows in the place of x would never be made dense."""
    readers = readers_of(x, operations)
    return bool(readers) and all(_multiplies(op, x) for op in readers)


def _multiplies(op: Operation, x: Value) -> bool:
    """Whether it is a product of these rows that could take them compressed."""
    return (
        isinstance(op, Matmul)
        and (op.a == x or (op.a == x.T and op.bias is None and op.out.is_contiguous))
        and op.b.buffer is not x.buffer
        and (op.b.strides[1] == 1 or op.b.shape[1] == 1)
    )


def _instead_of(op: Operation, gather: Gather) -> Operation:
    if not isinstance(op, Matmul) or not _multiplies(op, gather.out):
        return op
    source, indices, is_transposed = gather.source, gather.indices, op.a != gather.out
    return SparseMatmul(
        op.a, op.b, op.bias, op.out, source=source, indices=indices, is_transposed=is_transposed
    )
