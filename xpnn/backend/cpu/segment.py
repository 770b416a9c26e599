"""A run of operations as one compiled program."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from xpnn.backend.cpu.depthwise import depthwise_tasks
from xpnn.backend.cpu.features import FirstLayer, find_first_layer, part_of
from xpnn.backend.cpu.in_place import find_sole_reader
from xpnn.backend.cpu.loops import loop_tasks
from xpnn.backend.cpu.maps import map_task
from xpnn.backend.cpu.moves import (
    copy_tasks,
    gather_task,
    lookup_tasks,
    scatter_task,
    scatter_tasks,
)
from xpnn.backend.cpu.partial_sums import PartialSums, splits_by_depth
from xpnn.backend.cpu.products import cell_task, depth_task, product_tasks
from xpnn.backend.cpu.sparse import sparse_tasks
from xpnn.backend.cpu.spatial import fold_tasks, pool_tasks, reframe_tasks
from xpnn.backend.cpu.table_rows import distinct_tasks, save_tasks, store_tasks
from xpnn.backend.cpu.tasks import Task, into_phases, split
from xpnn.backend.cpu.winograd import winograd_task, winograd_tasks
from xpnn.backend.depthwise import Depthwise, DepthwiseGradient
from xpnn.backend.fusion import FusedMatmul, is_deep, product_of
from xpnn.backend.loop import Loop
from xpnn.backend.operations import (
    Copy,
    ForeignCall,
    Gather,
    HostCall,
    Lookup,
    Map,
    Operation,
    Product,
    ScatterAdd,
    Source,
    SumColumns,
)
from xpnn.backend.sparse import SparseMatmul
from xpnn.backend.spatial import FoldMatmul, Pool, Reframe, Unpool
from xpnn.backend.table_rows import Distinct, SaveRows, StoreRows
from xpnn.backend.tensor import Tensor
from xpnn.backend.winograd import Winograd, WinogradGradient
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import MAX_PARTS, Call, Memory, Program, address_of
from xpnn_kernels.cpu.records import MATRIX, SPARSE

# With fewer multiply-adds than this in a step, a second thread costs more than it saves.
WORK_FOR_TWO_THREADS = 800_000
# Below this it depends on how close the cores are, so a step starts alone and tries a team later.
_WORK_SURE_TO_GAIN = 10_000_000


def has_kernel(operation: Operation) -> bool:
    if isinstance(operation, Gather):
        dtype = operation.source.dtype
        return dtype.isnative and (dtype.kind in "biu" or dtype in (np.float32, np.float64))
    return not isinstance(operation, HostCall)


def useful_threads(operations: list[Operation]) -> int:
    """Each added thread saves less and makes every wait longer, hence the root."""
    work = sum(operation.work for operation in operations)
    # With few rows the time goes in reading the right-hand matrix.
    dense = (op for op in operations if isinstance(op, Product) and type(op) is not SparseMatmul)
    work += sum(8 * op.b.size for op in dense)
    return max(1, min(int(2 * math.cbrt(work / WORK_FOR_TWO_THREADS)), MAX_PARTS))


LOWERINGS: dict[type, Callable[[Any, int, Memory], list[Task]]] = {
    Copy: copy_tasks,
    Lookup: lookup_tasks,
    Loop: loop_tasks,
    ScatterAdd: scatter_tasks,
    Distinct: distinct_tasks,
    StoreRows: store_tasks,
    SaveRows: save_tasks,
    FoldMatmul: fold_tasks,
    Winograd: winograd_tasks,
    Pool: pool_tasks,
    Unpool: pool_tasks,
    Depthwise: depthwise_tasks,
    DepthwiseGradient: depthwise_tasks,
    Reframe: reframe_tasks,
}


class WholeStep:
    """What each of a step's segments needs to know of all its operations."""

    def __init__(self, operations: list[Operation], parts: int) -> None:
        self.length, self.parts = len(operations), parts
        self.first_layer = find_first_layer(operations, parts)
        self.trained = {
            v.buffer for op in operations for v in op.writes if not v.buffer.is_temporary
        }


class CompiledSegment:
    def __init__(self, operations: list[Operation], step: WholeStep) -> None:
        self._operations = operations  # they own the memory that the records point to
        self._is_whole_step, parts = len(operations) == step.length, step.parts
        self._first_layer, self._trained = step.first_layer, step.trained
        self._parts, self._memory = parts, Memory()
        self._slots: dict[Source, np.ndarray] = {}
        self._sums = PartialSums(parts, self._memory)
        self.phases = into_phases(self._stages(), parts)
        self.program = Program(
            self.phases, self._memory, sum(op.work for op in operations) >= _WORK_SURE_TO_GAIN
        )
        self.run, self.nbytes = self.program.run, self._memory.nbytes

    def _stages(self) -> Iterator[list[Task]]:
        ready = self._input_stages() if self._is_whole_step else {}
        for operation in self._operations:
            if self._sums.stand_before(operation):
                yield from self._sums.finish(self._tasks)
            yield ready[operation]() if operation in ready else self._tasks(operation)
        yield from self._sums.finish(self._tasks)

    def _input_stages(self) -> dict[Operation, Callable[[], list[Task]]]:
        """For the operations on the step's input, where they can do better together."""
        if (layer := self._first_layer) and not layer.is_sparse:
            return self._by_features(layer)
        if not (pair := find_sole_reader(self._operations)):
            return {}
        gather, reader = pair
        table = address_of(self._memory.allocate(gather.out.shape[0], np.int64))
        return {
            gather: partial(self._gather_tasks, gather, table),
            reader: partial(product_tasks, reader, self._parts, self._memory, table),
        }

    def _gather_tasks(self, op: Gather, row_table: int = 0) -> list[Task]:
        return [
            gather_task(op, self._slot(op), part, rows, self._memory, row_table=row_table)
            for part, rows in enumerate(split(op.out.shape[0], self._parts))
        ]

    def _by_features(self, layer: FirstLayer) -> dict[Operation, Callable[[], list[Task]]]:
        """Each thread gathers, multiplies and updates its own features."""
        memory, (rows, depth) = self._memory, product_of(layer.forward).a.shape
        slices, out = split(depth, self._parts), product_of(layer.forward).out

        def slab(features: slice) -> Tensor:
            elements = rows * (features.stop - features.start)
            return Tensor.of(memory.allocate(elements, out.dtype)).reshape(rows, -1)

        slabs = [[slab(features) for _ in layer.preparation] for features in slices]

        def tasks(whole: Operation) -> list[Task]:
            is_forward = whole is layer.forward
            sums = self._sums.places(out, len(slices)) if is_forward else [out] * len(slices)
            if is_forward and isinstance(whole, FusedMatmul):
                self._sums.then(whole.epilogue)
            return [
                self._whole_task(
                    part_of(layer, features, slabs[part], sums[part])[whole], part, features.start
                )
                for part, features in enumerate(slices)
            ]

        every = *layer.preparation, layer.forward, layer.gradient
        return {whole: partial(tasks, whole) for whole in every}

    def _whole_task(self, op: Operation, part: int, first_col: int) -> Task:
        rows, cols = (slice(0, size) for size in op.writes[0].shape)
        if isinstance(op, Gather):
            return gather_task(op, self._slot(op), part, rows, self._memory, first_col)
        if isinstance(op, Map):
            return map_task(op, part, rows, cols, self._memory)
        assert isinstance(op, Product | FusedMatmul)
        return cell_task(op, part, rows, cols, self._memory)

    def _slot(self, op: Gather | SparseMatmul) -> int:
        """The address at which `rebind` describes the operation's data."""
        if op.source not in self._slots:
            self._slots[op.source] = self._memory.allocate(
                1, SPARSE if op.source.is_sparse else MATRIX
            )
        return address_of(self._slots[op.source])

    def _is_split_by_depth(self, op: Product | FusedMatmul) -> bool:
        layer, product = self._first_layer, product_of(op)
        if layer and op in (layer.forward, layer.gradient):
            return op is layer.forward  # as `_by_features` sums, for data that it cannot read
        return is_deep(product) or splits_by_depth(product, product.b.buffer in self._trained)

    def _product_tasks(self, op: Product | FusedMatmul) -> list[Task]:
        if isinstance(product := product_of(op), SparseMatmul):
            return sparse_tasks(op, self._slot(product), self._parts, self._memory)
        if self._parts == 1 or not self._is_split_by_depth(op):
            return product_tasks(op, self._parts, self._memory)
        pieces = self._sums.pieces(product.depth, product.out)
        if isinstance(op, FusedMatmul):
            self._sums.then(op.epilogue)
        return [depth_task(product, *piece, self._memory) for piece in pieces]

    def _tasks(self, op: Operation) -> list[Task]:
        parts, memory = self._parts, self._memory
        if isinstance(op, Gather):
            return self._gather_tasks(op)
        if isinstance(op, Map):
            slices, cols = split(op.shape[0], parts), slice(0, op.shape[1])
            return [map_task(op, part, rows, cols, memory) for part, rows in enumerate(slices)]
        if isinstance(op, SumColumns):
            slices, cols = split(op.shape[0], parts), slice(0, op.shape[1])
            sums = zip(*(self._sums.places(out, len(slices)) for out in op.outputs), strict=True)
            return [
                map_task(replace(op, outputs=outputs), part, rows, cols, memory)
                for part, (rows, outputs) in enumerate(zip(slices, sums, strict=True))
            ]
        if isinstance(op, ScatterAdd) and 2 * parts * op.out.size <= op.rows.size:
            return [
                scatter_task(ScatterAdd(op.rows[some], op.tokens[some], out), part, memory)
                for part, some, out in self._sums.pieces(op.rows.shape[0], op.out)
            ]
        if isinstance(op, WinogradGradient):
            return [
                winograd_task(
                    replace(op, images=op.images[some], error=op.error[some], out=out), part, memory
                )
                for part, some, out in self._sums.pieces(op.images.shape[0], op.out)
            ]
        if isinstance(op, Product | FusedMatmul):
            return self._product_tasks(op)
        if isinstance(op, ForeignCall):
            entries = np.array(op.in_c())
            call = Call(kernel("foreign", "call_c", len(entries) - 1), memory.table(entries))
            return [Task(0, call, op.reads, op.writes)]
        return LOWERINGS[type(op)](op, parts, memory)

    def rebind(self) -> None:
        for source, slot in self._slots.items():
            data = source.data
            if source.is_sparse:
                arrays = (data.data, data.indices, data.indptr)
                slot[0] = (*map(address_of, arrays), data.indices.itemsize)
            else:
                slot[0] = (address_of(data), 0, *data.strides)
