"""Kernel calls for matrix products."""

import numpy as np

from xpnn.backend.cpu.addresses import address, matrix, offsets
from xpnn.backend.cpu.blocking import (
    Left,
    grid,
    is_row_major,
    repays_rounding,
)
from xpnn.backend.cpu.maps import formula_kernel, map_task
from xpnn.backend.cpu.multiply import Epilogue, bfloat16_kernel, kernels_for, list_bytes, multiply
from xpnn.backend.cpu.spatial import convolution_kernels
from xpnn.backend.cpu.tasks import Task, split
from xpnn.backend.fusion import FusedMatmul, product_of
from xpnn.backend.operations import BatchedMatmul, Matmul, Product
from xpnn.backend.spatial import PatchMatmul
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import (
    RANK_ONE_UPDATE,
    STACK,
)
from xpnn_kernels.formulas import updates


def epilogue_of(
    op: Product | FusedMatmul, part: int, rows: slice, cols: slice, memory: Memory
) -> tuple[Epilogue | None, list[Tensor], list[Tensor]]:
    """With what it reads and writes."""
    if not isinstance(op, FusedMatmul):
        return None, [], []
    task = map_task(op.epilogue, part, rows, cols, memory)
    whole = () if op.epilogue.trace.is_elementwise else ("cols",)
    return (
        Epilogue(task.call, op.operand, op.stores_product, whole),
        [*task.reads],
        [*task.writes],
    )


def cell_task(
    op: Product | FusedMatmul,
    part: int,
    rows: slice,
    cols: slice,
    memory: Memory,
    row_table: int = 0,
) -> Task:
    if isinstance(op, FusedMatmul) and _is_rank_one_update(op):
        return _rank_one_task(op, part, rows, cols, memory)
    product = product_of(op)
    a, b, out = (
        Left.of(product.a, rows, in_pairs=repays_rounding(product)),
        product.b[:, cols],
        product.out[rows, cols],
    )
    if row_table:
        a = a._replace(row_table=row_table + 8 * rows.start)
    bias = None if product.bias is None else product.bias[:, cols]
    epilogue, reads, writes = epilogue_of(op, part, rows, cols, memory)
    reads += [a.touched, b] if bias is None else [a.touched, b, bias]
    call = multiply(a, b, out, part, memory, bias, epilogue, product)
    return Task(part, call, reads, [out, *writes])


def stack_task(op: Product | FusedMatmul, part: int, samples: slice, memory: Memory) -> Task:
    product = product_of(op)
    stacks = a, b, out = [tensor[samples] for tensor in (product.a, product.b, product.out)]
    cols = out.shape[-1]
    each = out[0].size // cols
    rows = slice(samples.start * each, samples.stop * each)
    epilogue, reads, writes = epilogue_of(op, part, rows, slice(0, cols), memory)
    first = (0,) * (out.ndim - 2)
    call = multiply(Left.of(a[first]), b[first], out[first], part, memory, None, epilogue)
    items = np.stack([address(stack) + offsets(stack, slice(-2)) for stack in stacks], axis=1)
    record = memory.record(STACK, count=len(items), items=memory.table(items), product=tuple(call))
    return Task(part, Call(kernel("matmul", "stack"), record), [a, b, *reads], [out, *writes])


def depth_task(product: Product, part: int, depth: slice, out: Tensor, memory: Memory) -> Task:
    """The part of the product's sum that comes from a slice of its depth."""
    a, b = Left.of(product.a, depth=depth, in_pairs=repays_rounding(product)), product.b[depth]
    bias = None if depth.start else product.bias
    reads = [a.touched, b] if bias is None else [a.touched, b, bias]
    return Task(part, multiply(a, b, out, part, memory, bias, whole=product), reads, [out])


def is_plain_descent(op: FusedMatmul) -> bool:
    """Whether the product is a gradient, and all that is done with it is a step of plain SGD."""
    product, update = op.product, op.epilogue
    return (
        update.formula is updates.sgd
        and update.inputs == (product.out, *update.outputs)
        and update.per_row[0].size == 1
        and product.bias is None
        and not op.stores_product
    )


def _is_rank_one_update(op: FusedMatmul) -> bool:
    product = op.product
    is_rank_one = isinstance(product, Matmul) and product.depth == 1
    return is_rank_one and is_row_major(product.b) and is_plain_descent(op)


def _rank_one_task(op: FusedMatmul, part: int, rows: slice, cols: slice, memory: Memory) -> Task:
    formula_kernel(op.epilogue.trace)  # for any other batch size
    a, b = op.product.a[rows], op.product.b[:, cols]
    out, lr = op.epilogue.outputs[0][rows, cols], op.epilogue.per_row[0]
    record = memory.record(
        RANK_ONE_UPDATE,
        rows=out.shape[0],
        cols=out.shape[1],
        scratch=memory.scratch(part, "a", list_bytes(out.shape[0])),
        a=matrix(a),
        b=matrix(b),
        out=matrix(out),
        lr=matrix(lr),
    )
    return Task(part, Call(kernels_for(out).rank_one_update, record), [a, b, lr], [out])


def product_tasks(
    op: Product | FusedMatmul, parts: int, memory: Memory, row_table: int = 0
) -> list[Task]:
    product = product_of(op)
    if isinstance(product, BatchedMatmul):
        samples = enumerate(split(product.out.shape[0], parts))
        return [stack_task(op, part, some, memory) for part, some in samples]
    # Kernels that another shape of this model would use are compiled now.
    if product.may_round:
        bfloat16_kernel(product.out.dtype)
    if isinstance(product, PatchMatmul):
        convolution_kernels(product.out.dtype)
    cells = enumerate(
        grid(product, parts, len(op.epilogue.outputs) if isinstance(op, FusedMatmul) else 1)
    )
    return [cell_task(op, part, *cell, memory, row_table) for part, cell in cells]
