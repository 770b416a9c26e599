"""Kernel calls for matrix products."""

from typing import NamedTuple

import numpy as np

from xpnn.backend.cpu.addresses import address, matrix, offsets
from xpnn.backend.cpu.blocking import (
    Left,
    blocks,
    grid,
    is_row_major,
    may_skip,
    most_nonzero,
    repays_rounding,
)
from xpnn.backend.cpu.maps import formula_kernel, map_share
from xpnn.backend.cpu.work import Share, split
from xpnn.backend.fusion import FusedMatmul, product_of
from xpnn.backend.operations import BatchedMatmul, Matmul, Product
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.library import is_cached, kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import (
    BLOCK_ROWS,
    CACHE_LINE,
    CHOICE,
    MASK_BITS,
    MATMUL,
    RANK_ONE_UPDATE,
    STACK,
)
from xpnn_kernels.formulas import updates


class Kernels(NamedTuple):
    matmul: int
    choose: int
    row_times_matrix: int
    row_times_transpose: int
    rank_one_update: int


def _kernels(tensor: Tensor) -> Kernels:
    """All of them at once, so that a new shape never finds one missing."""
    names = Kernels._fields
    return Kernels(
        *(kernel("matmul" if n in names[:2] else "matvec", n, tensor.dtype) for n in names)
    )


def _bfloat16_kernel(dtype: np.dtype) -> int:
    return kernel("matmul", "matmul", dtype, True)


def are_compiled(dtype: np.dtype) -> bool:
    """Whether the slowest kernel to compile is to be had at once."""
    return is_cached("matmul", "matmul", dtype)


_LEAST_NONZERO_TO_CHOOSE = 12


class Epilogue(NamedTuple):
    call: Call
    operand: int
    """Which of its operands is the product."""
    stores_product: bool = False
    whole: tuple[str, ...] = ()
    """The sizes that it cannot have cut into blocks."""


def _list_bytes(count: int) -> int:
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

    def call(self, function: int, strip_elements: int, **fields: object) -> Call:
        """`strip_elements` is the size of a block that need not be stored, or else 0."""
        a, b, out, part, memory, bias, epilogue = self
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

    def lists(self, count: int) -> int:
        return self.memory.scratch(self.part, "a", count * _list_bytes(self.b.shape[0]))

    def as_one_row(self, is_column: bool = False) -> Call | None:
        kernels, cols = _kernels(self.b), self.b.shape[1]
        if is_row_major(self.b) and not (is_column and self.bias is not None):
            lists = self.lists(1)
            return self.call(kernels.row_times_matrix, cols, packed_a=lists, is_column=is_column)
        if is_row_major(self.a.corner) and is_row_major(self.b.T):
            return self.call(kernels.row_times_transpose, cols, is_column=is_column)
        return None

    def as_one_column(self) -> Call | None:
        """A tile would use one lane of each vector; the transposed product uses them all."""
        a, b, out = self.a.corner, self.b, self.out
        if a.ndim != 2 or a.shape[1] == 1 or not (b.is_contiguous and out.is_contiguous):
            return None
        return self._replace(a=Left.of(b.T), b=a.T, out=out.T).as_one_row(is_column=True)

    def as_lists(self) -> Call:
        lists = self.lists(1 if is_row_major(self.a.corner) else MASK_BITS)
        function = kernel("thin", "thin_matmul", self.b.dtype)
        return self.call(function, MASK_BITS * self.b.shape[1], packed_a=lists)

    def in_blocks(self, function: int, keeps_b: bool = False, skips: bool = False) -> Call:
        whole = self.epilogue.whole if self.epilogue else ()
        cut = blocks(self.a, self.b, self.part, self.memory, whole, keeps_b, skips)
        # Partial sums have to last from one block of depth to the next.
        strip = BLOCK_ROWS * cut["block_cols"] if cut["block_depth"] >= self.b.shape[0] else 0
        return self.call(function, strip, **cut)

    def or_skipping(self, dense: Call) -> Call:
        most = most_nonzero(len(self.a.rows), self.b)
        if most < _LEAST_NONZERO_TO_CHOOSE:
            return dense
        calls = {"thin": tuple(self.in_blocks(dense.kernel, skips=True)), "dense": tuple(dense)}
        return Call(_kernels(self.b).choose, self.memory.record(CHOICE, most_nonzero=most, **calls))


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
    cell, tiled = _Cell(a, b, out, part, memory, bias, epilogue), _kernels(b).matmul
    if a.is_one_row:
        return cell.as_one_row() or cell.in_blocks(tiled)
    if a.in_pairs:
        return cell.in_blocks(_bfloat16_kernel(b.dtype), whole is not None and whole.repeats_b)
    if whole is None:
        return cell.in_blocks(tiled)
    if whole.out.shape[1] == 1 and (call := cell.as_one_column()):
        return call
    if whole.is_thin and is_row_major(b):
        return cell.as_lists()
    dense = cell.in_blocks(tiled, whole.repeats_b)
    return cell.or_skipping(dense) if may_skip(whole) else dense


def _epilogue(
    op: Product | FusedMatmul, part: int, rows: slice, cols: slice, memory: Memory
) -> tuple[Epilogue | None, list[Tensor], list[Tensor]]:
    """With what it reads and writes."""
    if not isinstance(op, FusedMatmul):
        return None, [], []
    share = map_share(op.epilogue, part, rows, cols, memory)
    whole = () if op.epilogue.trace.is_elementwise else ("cols",)
    return (
        Epilogue(share.call, op.operand, op.stores_product, whole),
        [*share.reads],
        [*share.writes],
    )


def cell_share(
    op: Product | FusedMatmul,
    part: int,
    rows: slice,
    cols: slice,
    memory: Memory,
    row_table: int = 0,
) -> Share:
    if isinstance(op, FusedMatmul) and _is_rank_one_update(op):
        return _rank_one_share(op, part, rows, cols, memory)
    product = product_of(op)
    a, b, out = (
        Left.of(product.a, rows, in_pairs=repays_rounding(product)),
        product.b[:, cols],
        product.out[rows, cols],
    )
    if row_table:
        a = a._replace(row_table=row_table + 8 * rows.start)
    bias = None if product.bias is None else product.bias[:, cols]
    epilogue, reads, writes = _epilogue(op, part, rows, cols, memory)
    reads += [a.touched, b] if bias is None else [a.touched, b, bias]
    call = multiply(a, b, out, part, memory, bias, epilogue, product)
    return Share(part, call, reads, [out, *writes])


def _stack_share(op: Product | FusedMatmul, part: int, samples: slice, memory: Memory) -> Share:
    product = product_of(op)
    stacks = a, b, out = [tensor[samples] for tensor in (product.a, product.b, product.out)]
    cols = out.shape[-1]
    each = out[0].size // cols
    rows = slice(samples.start * each, samples.stop * each)
    epilogue, reads, writes = _epilogue(op, part, rows, slice(0, cols), memory)
    first = (0,) * (out.ndim - 2)
    call = multiply(Left.of(a[first]), b[first], out[first], part, memory, None, epilogue)
    items = np.stack([address(stack) + offsets(stack, slice(-2)) for stack in stacks], axis=1)
    record = memory.record(STACK, count=len(items), items=memory.table(items), product=tuple(call))
    return Share(part, Call(kernel("matmul", "stack"), record), [a, b, *reads], [out, *writes])


def depth_share(product: Product, part: int, depth: slice, out: Tensor, memory: Memory) -> Share:
    """The part of the product's sum that comes from a slice of its depth."""
    a, b = Left.of(product.a, depth=depth, in_pairs=repays_rounding(product)), product.b[depth]
    return Share(part, multiply(a, b, out, part, memory, whole=product), [a.touched, b], [out])


def _is_rank_one_update(op: FusedMatmul) -> bool:
    product, update = op.product, op.epilogue
    return (
        update.formula is updates.sgd
        and update.inputs == (product.out, *update.outputs)
        and update.per_row[0].size == 1
        and isinstance(product, Matmul)
        and product.depth == 1
        and is_row_major(product.b)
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
        scratch=memory.scratch(part, "a", _list_bytes(out.shape[0])),
        a=matrix(a),
        b=matrix(b),
        out=matrix(out),
        lr=matrix(lr),
    )
    return Share(part, Call(_kernels(out).rank_one_update, record), [a, b, lr], [out])


def product_shares(
    op: Product | FusedMatmul, parts: int, memory: Memory, row_table: int = 0
) -> list[Share]:
    product = product_of(op)
    if isinstance(product, BatchedMatmul):
        samples = enumerate(split(product.out.shape[0], parts))
        return [_stack_share(op, part, some, memory) for part, some in samples]
    if product.may_round:
        _bfloat16_kernel(product.out.dtype)  # whether or not this shape uses it
    cells = enumerate(grid(product, parts))
    return [cell_share(op, part, *cell, memory, row_table) for part, cell in cells]
