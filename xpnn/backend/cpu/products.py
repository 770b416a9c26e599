"""Kernel calls for matrix products."""

from typing import NamedTuple

import numpy as np

from xpnn.backend.cpu.addresses import address, matrix, offsets
from xpnn.backend.cpu.blocking import BLOCK_ROWS, Left, blocks, grid, is_row_major, repays_rounding
from xpnn.backend.cpu.maps import formula_kernel, map_share
from xpnn.backend.cpu.work import Share, split
from xpnn.backend.fusion import FusedMatmul, product_of
from xpnn.backend.operations import BatchedMatmul, Matmul, Product
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.library import is_cached, kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import CACHE_LINE, MATMUL, RANK_ONE_UPDATE, STACK, THIN_ROWS
from xpnn_kernels.formulas import updates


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


def _bfloat16_kernel(dtype: np.dtype) -> int:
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


def _list_bytes(count: int) -> int:
    return 4 * count + CACHE_LINE


def _turns_into_one_row(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None) -> bool:
    """A tile would use one lane of each vector; the transposed product uses them all."""
    if a.ndim != 2 or a.shape[1] == 1 or not (b.is_contiguous and out.is_contiguous):
        return False
    return a.strides[1] == 1 or bias is None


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
    is_one_column = whole is not None and whole.out.shape[1] == 1
    is_thin, repeats_b = (False, False) if whole is None else (whole.is_thin, whole.repeats_b)
    assert is_row_major(out)
    assert is_row_major(b) or is_row_major(b.T)
    kernels, size = _kernels(b), b.dtype.itemsize
    left, is_one_row, fields = a.corner, a.is_one_row, dict[str, object]()
    if is_one_column and not is_one_row and _turns_into_one_row(left, b, out, bias):
        left, b, out, is_one_row, fields["is_column"] = b.T, left.T, out.T, True, True
    depth, cols = b.shape
    fields |= {"rows": 1 if is_one_row else len(a.rows), "cols": cols, "depth": depth}
    strip_elements = cols
    if is_one_row and is_row_major(b) and not (bias is not None and "is_column" in fields):
        function = kernels.row_times_matrix
        fields["packed_a"] = memory.scratch(part, "a", _list_bytes(depth))
    elif is_one_row and is_row_major(left):
        function = kernels.row_times_transpose
    elif is_thin and is_row_major(b) and not a.in_pairs:
        function, strip_elements = kernel("thin", "thin_matmul", b.dtype), THIN_ROWS * cols
        lists = 1 if is_row_major(a.corner) else THIN_ROWS
        fields["packed_a"] = memory.scratch(part, "a", lists * _list_bytes(depth))
    else:
        function = _bfloat16_kernel(b.dtype) if a.in_pairs else kernels.matmul
        fields |= (cut := blocks(a, b, part, memory, epilogue.whole if epilogue else (), repeats_b))
        # Partial sums have to last from one block of depth to the next.
        strip_elements = BLOCK_ROWS * cut["block_cols"] if cut["block_depth"] >= depth else 0

    if bias is not None:
        fields["bias"] = address(bias)
    if epilogue is not None:
        fields |= {"epilogue": tuple(epilogue.call), "product_operand": epilogue.operand}
        if strip_elements and not epilogue.stores_product:
            fields["strip"] = memory.scratch(part, "strip", strip_elements * size)
    return Call(
        function, memory.record(MATMUL, a=matrix(left), b=matrix(b), out=matrix(out), **fields)
    )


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
    op: Product | FusedMatmul, part: int, rows: slice, cols: slice, memory: Memory
) -> Share:
    if isinstance(op, FusedMatmul) and _is_rank_one_update(op):
        return _rank_one_share(op, part, rows, cols, memory)
    product = product_of(op)
    a, b, out = (
        Left.of(product.a, rows, in_pairs=repays_rounding(product)),
        product.b[:, cols],
        product.out[rows, cols],
    )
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
    return Share(part, multiply(a, b, out, part, memory), [a.touched, b], [out])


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


def product_shares(op: Product | FusedMatmul, parts: int, memory: Memory) -> list[Share]:
    product = product_of(op)
    if isinstance(product, BatchedMatmul):
        samples = enumerate(split(product.out.shape[0], parts))
        return [_stack_share(op, part, some, memory) for part, some in samples]
    if product.may_round:
        _bfloat16_kernel(product.out.dtype)  # whether or not this shape uses it
    cells = enumerate(grid(product, parts))
    return [cell_share(op, part, *cell, memory) for part, cell in cells]
