"""Running a formula on many narrow rows at once, such as batch norm on an image's few channels.

A narrow row leaves lanes empty, and costs as much in bookkeeping as in arithmetic. So a group of
rows is taken as one, and what holds for every row is repeated to match.
"""

import math
from dataclasses import replace

import numpy as np

from xpnn.backend.operations import FormulaOperation, Map, Matmul, Operation
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.target import host

_LEAST_ROWS = 1024
_ROW_COST = 1.5  # in vectors
_LEAST_GAIN = 1.4


def widen(operations: list[Operation]) -> list[Operation]:
    return [new for op in operations for new in _widened(op)]


def _group(op: FormulaOperation) -> int:
    (rows, cols), matrices = op.shape, op.inputs + op.outputs
    if (
        rows < _LEAST_ROWS
        or not op.trace.is_elementwise
        or any(value.size > 1 for value in op.per_row)
        or not all(value.is_contiguous and value.dtype == op.outputs[0].dtype for value in matrices)
        or all(value.shape[0] == rows for value in matrices)  # the kernel joins these rows itself
    ):
        return 1
    lanes = host().lanes(op.outputs[0].dtype)
    row_cost = _ROW_COST if isinstance(op, Map) else 0  # sums run down each column of vectors

    def cost(group: int) -> float:
        return (math.ceil(group * cols / lanes) + row_cost) / group

    half = rows // math.gcd(rows, 2)  # so that two threads keep the rows that they had
    best = min((group for group in range(1, lanes + 1) if half % group == 0), key=cost)
    return best if cost(1) >= _LEAST_GAIN * cost(best) else 1


def _widened(op: Operation) -> list[Operation]:
    if not isinstance(op, FormulaOperation) or (group := _group(op)) == 1:
        return [op]
    cols, dtype = op.shape[1], op.outputs[0].dtype
    ones = Tensor.of(np.ones((1, group), dtype))
    repeated = {
        row: Tensor.temporary((group, cols), dtype)
        for row in op.inputs + op.outputs
        if row.shape[0] == 1
    }

    def wide(values: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(repeated.get(value, value).reshape(-1, group * cols) for value in values)

    rows, sums = (
        [value for value in side if value in repeated] for side in (op.inputs, op.outputs)
    )
    return [
        *(Matmul(ones.T, row, None, repeated[row]) for row in dict.fromkeys(rows)),
        replace(op, inputs=wide(op.inputs), outputs=wide(op.outputs)),
        *(Matmul(ones, repeated[total], None, total) for total in sums),
    ]
