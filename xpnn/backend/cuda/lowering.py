"""From recorded operations to stages and cuBLAS calls."""

from dataclasses import replace
from typing import TypeAlias

from xpnn.backend.cuda import copies, images, maps, products, table_rows, tokens
from xpnn.backend.cuda.schedule import Repeat, as_one_launch, schedule
from xpnn.backend.cuda.stages import Access, Reach, Task, Tuning
from xpnn.backend.depthwise import Depthwise, DepthwiseGradient
from xpnn.backend.fusion import chain_maps
from xpnn.backend.loop import Loop
from xpnn.backend.operations import (
    BatchedMatmul,
    Copy,
    Gather,
    Lookup,
    Map,
    Matmul,
    Operation,
    ScatterAdd,
    SumColumns,
)
from xpnn.backend.spatial import FoldMatmul, PatchMatmul, Pool, Reframe, Unpool
from xpnn.backend.table_rows import Distinct, StoreRows
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda.formulas import is_supported
from xpnn_kernels.formulas import arithmetic

Lowered: TypeAlias = Task | Operation
"""An operation that is left as it is has no kernel, and runs as its reference form."""


def lower(operations: list[Operation], tuning: Tuning) -> list[Lowered]:
    parts: list[Lowered] = []
    unfolded: dict[Tensor, Tensor] = {}
    in_runs: dict[Tensor, Tensor] = {}
    for operation in operations:
        written = {value.buffer for value in operation.writes}
        in_runs = {total: runs for total, runs in in_runs.items() if total.buffer not in written}
        parts += _parts(operation, tuning, unfolded, in_runs)
        unfolded = {view: rows for view, rows in unfolded.items() if view.buffer not in written}
    return [
        maps.mapping(part, tuning) if isinstance(part, Map) and is_supported(part.trace) else part
        for part in chain_maps(parts, takes_reductions=True)
    ]


def _along_two_axes(stack: Tensor) -> Tensor:
    extra = 4 - stack.ndim
    return replace(stack, shape=(1,) * extra + stack.shape, strides=(0,) * extra + stack.strides)


def _repeat(loop: Loop, tuning: Tuning) -> Lowered:
    body = lower(loop.body, tuning)
    if len(tasks := [part for part in body if isinstance(part, Task)]) < len(body):
        return loop
    accesses = [Access(tensor, Reach.ALL) for tensor in loop.reads]
    accesses += (Access(tensor, Reach.ALL, writes=True) for tensor in loop.writes)
    settings = loop.writes[0].dtype, tuning.threads
    if whole := as_one_launch(tasks, loop.times, *settings):
        return Repeat(accesses, [whole], range(1))
    return Repeat(accesses, schedule(tasks, *settings), loop.times)


def _parts(
    op: Operation, tuning: Tuning, unfolded: dict[Tensor, Tensor], in_runs: dict[Tensor, Tensor]
) -> list[Lowered]:
    """Maps are left for later, when neighbouring ones have been joined."""
    match op:
        case Gather() if not op.source.is_sparse:
            return [copies.gather(op, tuning)]
        case Loop():
            return [_repeat(op, tuning)]
        case Copy():
            return [copies.copy(op.source, op.out, tuning)]
        case Lookup():
            return [tokens.look_up(op, tuning)]
        case ScatterAdd():
            return [*tokens.scatter_add(op, tuning)]
        case Distinct():
            return [*table_rows.distinct(op, tuning)]
        case StoreRows():
            return [table_rows.store_rows(op, tuning)]
        case SumColumns() if is_supported(op.trace):
            return [*maps.column_sums(op, tuning, in_runs)]
        case Matmul(sums_rows=True) if op.depth > tuning.rows_a_sum:
            sums = SumColumns(arithmetic.copy, (op.b,), (), (op.out,))
            return [*maps.column_sums(sums, tuning, in_runs)]
        case Matmul():
            return products.product(op.a, op.b, op.bias, op.out, tuning)
        case BatchedMatmul() if op.out.ndim <= 4:
            a, b, out = map(_along_two_axes, (op.a, op.b, op.out))
            return [*products.stacked_product(a, b, out, tuning)]
        case PatchMatmul():
            return images.patch_product(op, tuning, unfolded)
        case FoldMatmul():
            return images.fold_product(op, tuning)
        case Pool():
            return [images.pool(op, tuning)]
        case Unpool():
            return [images.unpool(op, tuning)]
        case Depthwise():
            return [images.depthwise(op, tuning)]
        case DepthwiseGradient():
            return [images.depthwise_gradient(op, tuning)]
        case Reframe():
            return [images.reframe(op, tuning)]
    return [op]
