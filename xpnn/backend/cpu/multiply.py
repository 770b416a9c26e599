"""Which kernel does one thread's part of a product, and its record."""

from typing import NamedTuple

import numpy as np

from xpnn.backend.cpu.addresses import address, matrix
from xpnn.backend.cpu.blocking import (
    Left,
    blocks,
    is_row_major,
    may_skip,
    most_nonzero,
)
from xpnn.backend.operations import LONGEST_CHAIN, PRODUCT_RUN, Product
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.library import is_cached, kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import (
    BLOCK_ROWS,
    CACHE_LINE,
    CHOICE,
    MATMUL,
    SUM_RUN,
)

_LEAST_NONZERO_TO_CHOOSE = 12


class Kernels(NamedTuple):
    matmul: int
    choose: int
    row_times_matrix: int
    row_times_transpose: int
    rank_one_update: int


def kernels_for(tensor: Tensor) -> Kernels:
    """All of them at once, so that a new shape never finds one missing."""
    modules = ("matmul", "choice", "matvec", "matvec", "matvec")
    return Kernels(
        *(kernel(*names, tensor.dtype) for names in zip(modules, Kernels._fields, strict=True))
    )


def bfloat16_kernel(dtype: np.dtype) -> int:
    return kernel("matmul", "matmul", dtype, True)


def are_compiled(dtype: np.dtype) -> bool:
    """Whether the slowest kernel to compile is to be had at once."""
    return is_cached("matmul", "matmul", dtype)


class Epilogue(NamedTuple):
    call: Call
    operand: int
    """Which of its operands is the product."""
    stores_product: bool = False
    whole: tuple[str, ...] = ()
    """The sizes that it cannot have cut into blocks."""


def list_bytes(count: int) -> int:
    return 4 * count + CACHE_LINE


class _Cell(NamedTuple):
    """One thread's out = a @ b + bias, for which any of the kernels could be called."""

    a: Left
    b: Tensor
    out: Tensor
    part: int
    memory: Memory
    bias: Tensor | None
    epilogue: Epilogue | None
    trusts_b: bool
    sums_rows: bool

    def call(self, function: int, strip_elements: int, **fields: object) -> Call:
        """`strip_elements` is the size of a block that need not be stored, or else 0."""
        a, b, out, part, memory, bias, epilogue, trusts_b, _ = self
        fields["trusts_b"] = trusts_b and not self.sums_rows  # which has no zeros to look for
        if bias is not None:
            fields["bias"] = address(bias)
        if epilogue is not None:
            fields |= {"epilogue": tuple(epilogue.call), "product_operand": epilogue.operand}
            if strip_elements and not epilogue.stores_product:
                fields["strip"] = memory.scratch(part, "strip", strip_elements * b.dtype.itemsize)
        shape = {"rows": len(a.rows), "depth": b.shape[0], "cols": b.shape[1]}
        left = (0, 0, 0, b.dtype.itemsize) if a.row_table else matrix(a.corner)
        matrices = {"a": left, "b": matrix(b), "out": matrix(out)}
        return Call(function, memory.record(MATMUL, **shape, **matrices, **fields))

    def runs(self) -> dict[str, int]:
        """For the kernels that sum a row at a time. A plain sum can afford shorter runs."""
        depth, cols = self.b.shape
        if depth <= (SUM_RUN if self.sums_rows else LONGEST_CHAIN):
            return {}
        length = SUM_RUN if self.sums_rows else PRODUCT_RUN
        return {"block_depth": length, "totals": self.memory.totals(self.part, cols)}

    def as_one_row(self, is_column: bool = False) -> Call | None:
        kernels, cols = kernels_for(self.b), self.b.shape[1]
        if is_row_major(self.b) and not (is_column and self.bias is not None):
            nonzero = self.memory.scratch(self.part, "a", list_bytes(self.b.shape[0]))
            fields = self.runs() | {"packed_a": nonzero, "is_column": is_column}
            return self.call(kernels.row_times_matrix, cols, **fields)
        if is_row_major(self.a.corner) and is_row_major(self.b.T):
            return self.call(kernels.row_times_transpose, cols, is_column=is_column)
        return None

    def as_one_column(self) -> Call | None:
        """A tile would use one lane of each vector; the transposed product uses them all."""
        a, b, out = self.a.corner, self.b, self.out
        if a.ndim != 2 or a.shape[1] == 1 or not (b.is_contiguous and out.is_contiguous):
            return None
        turned = self._replace(a=Left.of(b.T), b=a.T, out=out.T, trusts_b=False)
        return turned.as_one_row(is_column=True)

    def in_blocks(self, function: int, keeps_b: bool = False, skips: bool = False) -> Call:
        whole = self.epilogue.whole if self.epilogue else ()
        cut = blocks(self.a, self.b, self.part, self.memory, whole, keeps_b, skips)
        # Partial sums have to last from one block of depth to the next.
        strip = BLOCK_ROWS * cut["block_cols"] if cut["block_depth"] >= self.b.shape[0] else 0
        return self.call(function, strip, **cut)

    def or_skipping(self, dense: Call) -> Call:
        most = most_nonzero(len(self.a.rows), self.b, self.trusts_b)
        if most < _LEAST_NONZERO_TO_CHOOSE:
            return dense
        calls = {"skipping": tuple(self.in_blocks(dense.kernel, skips=True)), "dense": tuple(dense)}
        return Call(
            kernels_for(self.b).choose, self.memory.record(CHOICE, most_nonzero=most, **calls)
        )


def multiply(
    a: Left,
    b: Tensor,
    out: Tensor,
    part: int,
    memory: Memory,
    bias: Tensor | None = None,
    epilogue: Epilogue | None = None,
    whole: Product | None = None,
) -> Call:
    """One thread's call for out = a @ b + bias. `whole` is the product that it is a cell of."""
    assert is_row_major(out)
    assert is_row_major(b) or is_row_major(b.T)
    promises = (whole.trusts_b, whole.sums_rows) if whole else (False, False)
    cell, tiled = _Cell(a, b, out, part, memory, bias, epilogue, *promises), kernels_for(b).matmul
    if a.is_one_row:
        return cell.as_one_row() or cell.in_blocks(tiled)
    if a.in_pairs:
        return cell.in_blocks(bfloat16_kernel(b.dtype), whole is not None and whole.repeats_b)
    if whole is None:
        return cell.in_blocks(tiled)
    if whole.out.shape[1] == 1 and (call := cell.as_one_column()):
        return call
    dense = cell.in_blocks(tiled, whole.repeats_b)
    return cell.or_skipping(dense) if may_skip(whole) else dense
