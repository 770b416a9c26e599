"""A recorded step on a GPU."""

import cupy

from xpnn.backend.fusion import drop_unused
from xpnn.backend.operations import Operation
from xpnn.backend.plan import BasePlan, ReferenceSegment, allocate


class CudaPlan(BasePlan):
    def __init__(self, operations: list[Operation], compiled: bool, precision: str) -> None:
        operations = drop_unused(operations)
        super().__init__(operations, allocate(operations, cupy))
        self._segments = [ReferenceSegment(operations)]
