"""Dropout."""

import numpy as np

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, memory_order, undo_transpose
from xpnn.checks import fraction
from xpnn.layers.base import Backward, FusedLayer
from xpnn.tracing.tape import current
from xpnn_kernels.formulas.dropout import dropout


class Dropout(FusedLayer):
    """In training, zero each element with probability `rate` and divide the rest by 1 - rate."""

    def __init__(self, rate: float = 0.5) -> None:
        self.rate = fraction("the dropout rate", rate)

    def fixed_settings(self) -> tuple[object, ...]:
        return (self.rate,)

    def trace(self, x: Value) -> Value:
        if not self.training or self.rate == 0:
            return x.copy()
        return x * super().trace(np.ones_like(x)) if current().is_in_grad else super().trace(x)

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        rate = fraction("the dropout rate", self.rate)
        if not ops.training or rate == 0:
            return x, lambda error: error
        order = memory_order(x)
        cols = x.shape[order[-1]]
        rows = x.size // cols
        column = ops.constant(np.arange(cols), np.uint32)
        per_row = (
            ops.row_numbers(rows),
            ops.random_key(),
            ops.scalar(int(rate * 2**32), np.uint32),
            ops.scalar(1 / (1 - rate)),
        )

        def drop(values: Value) -> Value:
            return undo_transpose(
                ops.map(dropout, values.transpose(*order), column, per_row=per_row), order
            )

        return drop(x), drop  # the same key gives the gradient the same mask
