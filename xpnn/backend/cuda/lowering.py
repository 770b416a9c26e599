"""From recorded operations to stages and cuBLAS calls."""

from typing import TypeAlias

from xpnn.backend.cuda import copies, images, maps, products
from xpnn.backend.cuda.stages import Task, Tuning
from xpnn.backend.depthwise import Depthwise, DepthwiseGradient
from xpnn.backend.fusion import chain_maps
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
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda.formulas import is_supported
from xpnn_kernels.formulas import arithmetic

Lowered: TypeAlias = Task | Operation
"""An operation that is left as it is has no kernel, and runs as its reference form."""


def lower(operations: list[Operation], tuning: Tuning) -> list[Lowered]:
    parts: list[Lowered] = []
    unfolded: dict[Tensor, Tensor] = {}
    for operation in operations:
        parts += _parts(operation, tuning, unfolded)
        written = {value.buffer for value in operation.writes}
        unfolded = {view: rows for view, rows in unfolded.items() if view.buffer not in written}
    return [
        maps.mapping(part, tuning) if isinstance(part, Map) and is_supported(part.trace) else part
        for part in chain_maps(parts, takes_reductions=True)
    ]


def _parts(op: Operation, tuning: Tuning, unfolded: dict[Tensor, Tensor]) -> list[Lowered]:
    """Maps are left for later, when neighbouring ones have been joined."""
    match op:
        case Gather() if copies.can_gather(op.source):
            return [copies.gather(op, tuning)]
        case Copy():
            return [copies.copy(op.source, op.out, tuning)]
        case Lookup():
            return [copies.look_up(op, tuning)]
        case ScatterAdd():
            return [copies.scatter_add(op)]
        case SumColumns() if is_supported(op.trace):
            return [*maps.column_sums(op, tuning)]
        case Matmul(sums_rows=True) if op.depth > tuning.rows_a_sum:
            return [*maps.column_sums(SumColumns(arithmetic.copy, (op.b,), (), (op.out,)), tuning)]
        case Matmul():
            return products.product(op.a, op.b, op.bias, op.out, tuning)
        case BatchedMatmul() if op.out.ndim == 4:
            return [*products.stacked_product(op.a, op.b, op.out, tuning)]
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
