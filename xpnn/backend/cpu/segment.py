"""A run of operations as one compiled program."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from xpnn.backend.cpu.features import FirstLayer, find_first_layer, share_of
from xpnn.backend.cpu.in_place import find_sole_reader
from xpnn.backend.cpu.maps import map_share
from xpnn.backend.cpu.moves import (
    copy_shares,
    gather_share,
    lookup_shares,
    scatter_share,
    scatter_shares,
)
from xpnn.backend.cpu.products import cell_share, depth_share, product_shares
from xpnn.backend.cpu.spatial import fold_shares, pool_shares
from xpnn.backend.cpu.winograd import winograd_share, winograd_shares
from xpnn.backend.cpu.work import Share, into_phases, split
from xpnn.backend.fusion import FusedMatmul, is_deep, product_of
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
from xpnn.backend.winograd import Winograd, WinogradGradient
from xpnn_kernels.cpu.program import MAX_PARTS, Memory, Program, address_of
from xpnn_kernels.cpu.records import CACHE_LINE, MATRIX, SPARSE

# With fewer multiply-adds than this in a step, a second thread costs more than it saves.
WORK_FOR_TWO_THREADS = 800_000
# Below this it depends on how close the cores are, so a step starts alone and tries a team later.
_WORK_SURE_TO_GAIN = 10_000_000
_LONGEST_SUM = 4096  # rows; rounding builds up in a longer one


def has_kernel(operation: Operation) -> bool:
    if isinstance(operation, Gather):
        dtype = operation.source.dtype
        return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))
    return not isinstance(operation, HostCall)


def useful_threads(operations: list[Operation]) -> int:
    """Each added thread saves less and makes every wait longer, hence the root."""
    work = sum(operation.work for operation in operations)
    # With few rows the time goes in reading the right-hand matrix.
    work += sum(8 * op.b.size for op in operations if isinstance(op, Product))
    return max(1, min(int(2 * math.cbrt(work / WORK_FOR_TWO_THREADS)), MAX_PARTS))


LOWERINGS: dict[type, Callable[[Any, int, Memory], list[Share]]] = {
    Copy: copy_shares,
    Lookup: lookup_shares,
    ScatterAdd: scatter_shares,
    FoldMatmul: fold_shares,
    Winograd: winograd_shares,
    Pool: pool_shares,
    Unpool: pool_shares,
}


class CompiledSegment:
    def __init__(self, operations: list[Operation], parts: int, is_whole_step: bool) -> None:
        self._operations = operations  # they own the memory that the records point to
        self._is_whole_step = is_whole_step
        self._parts, self._memory = parts, Memory()
        self._slots: dict[Source, np.ndarray] = {}
        self._unsummed: dict[Buffer, Matmul] = {}
        self.phases = into_phases(self._stages(), parts)
        self.program = Program(
            self.phases, self._memory, sum(op.work for op in operations) >= _WORK_SURE_TO_GAIN
        )
        self.run = self.program.run

    def _stages(self) -> Iterator[list[Share]]:
        """Threads' partial sums are added up only when one is needed, so that they share a wait."""
        ready = self._input_stages() if self._is_whole_step else {}
        for operation in self._operations:
            if any(value.buffer in self._unsummed for value in operation.reads):
                yield from self._totals()
            yield from ready.get(operation) or [self._shares(operation)]
        yield from self._totals()

    def _input_stages(self) -> dict[Operation, list[list[Share]]]:
        """For the operations on the step's input, where they can do better together."""
        if first_layer := find_first_layer(self._operations, self._parts):
            return self._by_features(first_layer)
        if not (pair := find_sole_reader(self._operations)):
            return {}
        gather, reader = pair
        table = address_of(self._memory.allocate(gather.out.shape[0], np.int64))
        return {
            gather: [self._gather_shares(gather, table)],
            reader: [product_shares(reader, self._parts, self._memory, table)],
        }

    def _gather_shares(self, op: Gather, row_table: int = 0) -> list[Share]:
        return [
            gather_share(op, self._slot(op), part, rows, self._memory, row_table=row_table)
            for part, rows in enumerate(split(op.out.shape[0], self._parts))
        ]

    def _by_features(self, layer: FirstLayer) -> dict[Operation, list[list[Share]]]:
        """Each thread multiplies its own features; then each adds up its own rows of the batch."""
        memory, product = self._memory, product_of(layer.forward)
        out, (height, width) = product.out, product.out.shape
        stages: dict[Operation, list[list[Share]]] = defaultdict(lambda: [[]])
        for part, features, sums in self._pieces_of_sum(product.depth, out):
            count = features.stop - features.start
            slabs = [
                Tensor.of(memory.allocate(height * count, out.dtype)).reshape(height, count)
                for _ in layer.preparation
            ]
            for whole, op in share_of(layer, features, slabs, sums).items():
                rows, cols = (slice(0, size) for size in op.writes[0].shape)
                if isinstance(op, Gather):
                    share = gather_share(op, self._slot(op), part, rows, memory, features.start)
                elif isinstance(op, Map):
                    share = map_share(op, part, rows, cols, memory)
                else:
                    assert isinstance(op, Product | FusedMatmul)
                    share = cell_share(op, part, rows, cols, memory)
                stages[whole][0].append(share)

        total = self._unsummed.pop(out.buffer)
        spans = (
            slice(rows.start * width, rows.stop * width) for rows in split(height, self._parts)
        )
        stages[layer.forward].append(
            [cell_share(total, part, slice(0, 1), span, memory) for part, span in enumerate(spans)]
        )
        if isinstance(layer.forward, FusedMatmul):
            stages[layer.forward].append(self._shares(layer.forward.epilogue))
        return stages

    def _slot(self, op: Gather) -> int:
        """The address at which `rebind` describes the gather's data."""
        if op.source not in self._slots:
            self._slots[op.source] = self._memory.allocate(
                1, SPARSE if op.source.is_sparse else MATRIX
            )
        return address_of(self._slots[op.source])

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

    def _pieces_of_sum(self, terms: int, out: Tensor) -> list[tuple[int, slice, Tensor]]:
        """Each thread, its terms, and where it puts their sum."""
        slices = split(terms, self._parts)
        return list(
            zip(range(len(slices)), slices, self._partial_sums(out, len(slices)), strict=True)
        )

    def _shares(self, op: Operation) -> list[Share]:
        parts, memory = self._parts, self._memory
        if isinstance(op, Gather):
            return self._gather_shares(op)
        if isinstance(op, Map):
            slices, cols = split(op.shape[0], parts), slice(0, op.shape[1])
            return [map_share(op, part, rows, cols, memory) for part, rows in enumerate(slices)]
        if isinstance(op, SumColumns):
            each = math.ceil(op.shape[0] / (parts * _LONGEST_SUM))
            slices, cols = split(op.shape[0], parts * each), slice(0, op.shape[1])
            sums = zip(*(self._partial_sums(out, len(slices)) for out in op.outputs), strict=True)
            return [
                map_share(replace(op, outputs=outputs), piece // each, rows, cols, memory)
                for piece, (rows, outputs) in enumerate(zip(slices, sums, strict=True))
            ]
        if isinstance(op, ScatterAdd) and 2 * parts * op.out.size <= op.rows.size:
            return [
                scatter_share(ScatterAdd(op.rows[some], op.tokens[some], out), part, memory)
                for part, some, out in self._pieces_of_sum(op.rows.shape[0], op.out)
            ]
        if isinstance(op, WinogradGradient):
            return [
                winograd_share(
                    replace(op, images=op.images[some], error=op.error[some], out=out), part, memory
                )
                for part, some, out in self._pieces_of_sum(op.images.shape[0], op.out)
            ]
        if isinstance(op, Product) and is_deep(op):
            return [
                depth_share(op, *piece, memory) for piece in self._pieces_of_sum(op.depth, op.out)
            ]
        if isinstance(op, Product | FusedMatmul):
            return product_shares(op, parts, memory)
        return LOWERINGS[type(op)](op, parts, memory)

    def rebind(self) -> None:
        for source, slot in self._slots.items():
            data = source.data
            if source.is_sparse:
                arrays = (data.data, data.indices, data.indptr)
                slot[0] = (*map(address_of, arrays), data.indices.itemsize)
            else:
                slot[0] = (address_of(data), 0, *data.strides)
