"""Kernel calls for formulas."""

from xpnn.backend.cpu.addresses import matrix
from xpnn.backend.cpu.tasks import Task
from xpnn.backend.operations import FormulaOperation, Map
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Call, Memory
from xpnn_kernels.cpu.records import CACHE_LINE, MAP, MAX_OPERANDS
from xpnn_kernels.elementary import ELEMENTARY
from xpnn_kernels.expression import Trace


def formula_kernel(trace: Trace) -> int:
    return kernel("rowwise", "formula", trace)


def window(tensor: Tensor, rows: slice, cols: slice) -> Tensor:
    """A part of a matrix. An axis of length one is broadcast, so it stays whole."""
    everything = slice(None)
    height, width = tensor.shape
    return tensor[rows if height > 1 else everything, cols if width > 1 else everything]


def map_task(op: FormulaOperation, part: int, rows: slice, cols: slice, memory: Memory) -> Task:
    reads = [window(tensor, rows, cols) for tensor in op.reads]
    writes = [window(tensor, rows, cols) for tensor in op.writes]
    height, width = rows.stop - rows.start, cols.stop - cols.start
    elements, per_row = reads[: len(op.inputs)] + writes, reads[len(op.inputs) :]
    assert all(tensor.shape[1] == 1 or tensor.strides[1] == 1 for tensor in elements)
    gapless = (
        isinstance(op, Map)
        and op.trace.is_elementwise
        and all(tensor.is_contiguous and tensor.shape[0] == height for tensor in elements)
        and all(tensor.size == 1 for tensor in per_row)
    )
    operands = [matrix(tensor) for tensor in reads + writes]
    costly = [node for node in op.trace.nodes if node.op in ELEMENTARY and op.trace.reductions]
    kept_bytes = sum(width * node.dtype.itemsize + 2 * CACHE_LINE for node in costly)
    record = memory.record(
        MAP,
        rows=height,
        cols=width,
        gapless_cols=width if gapless else 0,
        totals=0 if isinstance(op, Map) else memory.totals(part, width * len(writes)),
        kept=kept_bytes and memory.scratch(part, "kept", kept_bytes),
        operands=operands + [(0, 0, 0, 0)] * (MAX_OPERANDS - len(operands)),
    )
    function = (
        formula_kernel(op.trace)
        if isinstance(op, Map)
        else kernel("rowwise", "column_sums", op.trace)
    )
    return Task(part, Call(function, record), reads, writes)
