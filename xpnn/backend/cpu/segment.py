"""A run of operations as one compiled program."""

import math

import numpy as np

from xpnn.backend.cpu.maps import map_shares, matrix
from xpnn.backend.cpu.products import product_shares
from xpnn.backend.cpu.work import Share, into_phases, split
from xpnn.backend.fusion import FusedMatmul
from xpnn.backend.operations import Gather, HostCall, Map, Matmul, Operation, Source
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import MAX_PARTS, Call, Memory, Program, address_of
from xpnn_kernels.cpu.records import GATHER, MATRIX, SPARSE

# With fewer multiply-adds than this in a step, a second thread costs more than it saves.
WORK_FOR_TWO_THREADS = 1_500_000


def has_kernel(operation: Operation) -> bool:
    if isinstance(operation, Gather):
        dtype = operation.source.dtype
        return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))
    return not isinstance(operation, HostCall)


def useful_threads(operations: list[Operation]) -> int:
    """Each added thread saves less and makes every wait longer, hence the root."""
    work = sum(operation.work for operation in operations)
    return max(1, min(int(2 * math.sqrt(work / WORK_FOR_TWO_THREADS)), MAX_PARTS))


class CompiledSegment:
    def __init__(self, operations: list[Operation], parts: int) -> None:
        self._operations = operations  # they own the memory that the records point to
        self._parts, self._memory = parts, Memory()
        self._sources: list[tuple[Source, np.ndarray]] = []
        self.phases = into_phases(map(self._shares, operations), parts)
        self.program = Program(self.phases, self._memory)
        self.run = self.program.run

    def _shares(self, operation: Operation) -> list[Share]:
        if isinstance(operation, Gather):
            return self._gather_shares(operation)
        if isinstance(operation, Map):
            return map_shares(operation, self._parts, self._memory)
        assert isinstance(operation, Matmul | FusedMatmul)
        return product_shares(operation, self._parts, self._memory)

    def _gather_shares(self, op: Gather) -> list[Share]:
        slot = self._memory.allocate(1, SPARSE if op.source.is_sparse else MATRIX)
        self._sources.append((op.source, slot))
        stored = np.dtype(np.uint8) if op.source.dtype == bool else op.source.dtype
        name = "gather_sparse" if op.source.is_sparse else "gather"
        function = kernel("gather", name, stored, op.out.dtype)
        shares = []
        for part, rows in enumerate(split(op.out.shape[0], self._parts)):
            indices, out = op.indices[rows], op.out[rows]
            record = self._memory.record(
                GATHER,
                rows=out.shape[0],
                cols=out.shape[1],
                source=address_of(slot),
                indices=matrix(indices),
                out=matrix(out),
            )
            shares.append(Share(part, Call(function, record), [indices], [out]))
        return shares

    def rebind(self) -> None:
        for source, slot in self._sources:
            data = source.data
            if source.is_sparse:
                arrays = (data.data, data.indices, data.indptr)
                slot[0] = (*map(address_of, arrays), data.indices.itemsize)
            else:
                slot[0] = (address_of(data), 0, *data.strides)
