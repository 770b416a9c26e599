"""A run of operations as one compiled program."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from xpnn.backend.cpu.maps import map_share, map_shares
from xpnn.backend.cpu.moves import copy_shares, gather_shares, lookup_shares, scatter_shares
from xpnn.backend.cpu.products import depth_share, product_shares
from xpnn.backend.cpu.spatial import fold_shares, pool_shares
from xpnn.backend.cpu.work import Share, into_phases, split
from xpnn.backend.fusion import FusedMatmul, is_deep
from xpnn.backend.operations import (
    Copy,
    Gather,
    HostCall,
    Lookup,
    Map,
    Matmul,
    Operation,
    Product,
    ScatterAdd,
    Source,
    SumColumns,
)
from xpnn.backend.spatial import FoldMatmul, Pool, Unpool
from xpnn.backend.tensor import Buffer, Tensor
from xpnn_kernels.cpu.program import MAX_PARTS, Memory, Program, address_of
from xpnn_kernels.cpu.records import CACHE_LINE, MATRIX, SPARSE

# With fewer multiply-adds than this in a step, a second thread costs more than it saves.
WORK_FOR_TWO_THREADS = 1_500_000
_LONGEST_SUM = 4096  # rows; rounding builds up in a longer one


def has_kernel(operation: Operation) -> bool:
    if isinstance(operation, Gather):
        dtype = operation.source.dtype
        return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))
    return not isinstance(operation, HostCall)


def useful_threads(operations: list[Operation]) -> int:
    """Each added thread saves less and makes every wait longer, hence the root."""
    work = sum(operation.work for operation in operations)
    return max(1, min(int(2 * math.sqrt(work / WORK_FOR_TWO_THREADS)), MAX_PARTS))


_LOWERINGS: dict[type, Callable[[Any, int, Memory], list[Share]]] = {
    Map: map_shares,
    Copy: copy_shares,
    Lookup: lookup_shares,
    ScatterAdd: scatter_shares,
    FoldMatmul: fold_shares,
    Pool: pool_shares,
    Unpool: pool_shares,
}


class CompiledSegment:
    def __init__(self, operations: list[Operation], parts: int) -> None:
        self._operations = operations  # they own the memory that the records point to
        self._parts, self._memory = parts, Memory()
        self._sources: list[tuple[Source, np.ndarray]] = []
        self._unsummed: dict[Buffer, Matmul] = {}
        self.phases = into_phases(self._stages(), parts)
        self.program = Program(self.phases, self._memory)
        self.run = self.program.run

    def _stages(self) -> Iterator[list[Share]]:
        """Threads' partial sums are added up only when one is needed, so that they share a wait."""
        for operation in self._operations:
            if any(value.buffer in self._unsummed for value in operation.reads):
                yield from self._totals()
            yield self._shares(operation)
        yield from self._totals()

    def _totals(self) -> Iterator[list[Share]]:
        while self._unsummed:
            yield product_shares(self._unsummed.popitem()[1], self._parts, self._memory)

    def _partial_sums(self, out: Tensor, count: int) -> list[Tensor]:
        """Somewhere to put each of `count` parts of `out`."""
        if count == 1:
            return [out]
        stride = out.size + -out.size % (CACHE_LINE // out.dtype.itemsize)
        sums = Tensor.of(self._memory.allocate(count * stride, out.dtype)).reshape(count, stride)
        ones = self._memory.allocate(count, out.dtype)
        ones.fill(1)
        self._unsummed[out.buffer] = Matmul(
            Tensor.of(ones[None]), sums[:, : out.size], None, out.reshape(1, -1)
        )
        return [sums[part, : out.size].reshape(*out.shape) for part in range(count)]

    def _shares(self, op: Operation) -> list[Share]:
        parts, memory = self._parts, self._memory
        if isinstance(op, Gather):
            slot = memory.allocate(1, SPARSE if op.source.is_sparse else MATRIX)
            self._sources.append((op.source, slot))
            return gather_shares(op, address_of(slot), parts, memory)
        if isinstance(op, SumColumns):
            each = math.ceil(op.shape[0] / (parts * _LONGEST_SUM))
            slices, cols = split(op.shape[0], parts * each), slice(0, op.shape[1])
            sums = zip(*(self._partial_sums(out, len(slices)) for out in op.outputs), strict=True)
            return [
                map_share(replace(op, outputs=outputs), piece // each, rows, cols, memory)
                for piece, (rows, outputs) in enumerate(zip(slices, sums, strict=True))
            ]
        if isinstance(op, Product) and is_deep(op):
            slices = split(op.depth, parts)
            pairs = enumerate(zip(slices, self._partial_sums(op.out, len(slices)), strict=True))
            return [depth_share(op, part, depth, out, memory) for part, (depth, out) in pairs]
        if isinstance(op, Product | FusedMatmul):
            return product_shares(op, parts, memory)
        return _LOWERINGS[type(op)](op, parts, memory)

    def rebind(self) -> None:
        for source, slot in self._sources:
            data = source.data
            if source.is_sparse:
                arrays = (data.data, data.indices, data.indptr)
                slot[0] = (*map(address_of, arrays), data.indices.itemsize)
            else:
                slot[0] = (address_of(data), 0, *data.strides)
