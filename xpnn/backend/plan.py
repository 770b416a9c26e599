"""A recorded step, given memory and ready to replay."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from types import ModuleType
from typing import Protocol

import numpy as np

from xpnn.backend.arrays import Array
from xpnn.backend.cpu.segment import CompiledSegment, has_kernel, useful_threads
from xpnn.backend.fusion import drop_unused, fuse
from xpnn.backend.operations import Gather, Operation, Source
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.program import aligned_zeros
from xpnn_kernels.cpu.records import CACHE_LINE

_GPU_ALIGNMENT = 256  # what cuBLAS wants for its fastest kernels


class Writer(Protocol):
    @property
    def writes(self) -> tuple[Tensor, ...]: ...


class Segment(Protocol):
    def run(self, steps: int, first: int) -> None: ...

    def rebind(self) -> None:
        """Take note that the sources hold other data."""


class ReferenceSegment:
    def __init__(self, operations: list[Operation]) -> None:
        self._operations = operations

    def run(self, steps: int, first: int) -> None:
        for step in range(first, first + steps):
            array = partial(Tensor.array, step=step)
            for operation in self._operations:
                operation.reference(array)

    def rebind(self) -> None:
        pass


def allocate(operations: Sequence[Writer], xp: ModuleType = np) -> Array:
    """Give every temporary its own place in one arena, starting on a cache line."""
    buffers = dict.fromkeys(
        value.buffer for op in operations for value in op.writes if value.buffer.is_temporary
    )
    sizes = [buffer.size * buffer.dtype.itemsize for buffer in buffers]
    line = CACHE_LINE if xp is np else _GPU_ALIGNMENT
    starts = np.cumsum([0, *(size + -size % line for size in sizes)]).tolist()
    arena = aligned_zeros(starts[-1], np.uint8) if xp is np else xp.zeros(starts[-1], np.uint8)
    for buffer, start, size in zip(buffers, starts, sizes, strict=False):
        buffer.storage = arena[start : start + size].view(buffer.dtype)
    return arena


class BasePlan:
    """Runs of operations that have kernels are compiled; the rest run as their reference forms."""

    can_use_threads = False

    def __init__(self, operations: list[Operation], arena: Array) -> None:
        self.arena = arena
        self._sources = [op.source for op in operations if isinstance(op, Gather)]
        self._segments: list[Segment] = []

    def prepare(self, data: dict[Source, Array], thread_limit: int) -> None:
        """Bind each source to its data, until `release`."""
        for source in self._sources:
            array = data[source]
            # Kernels trust these.
            assert array.dtype == source.dtype
            assert array.shape[1:] == (source.cols,)
            source.data = array
        for segment in self._segments:
            segment.rebind()

    def release(self) -> None:
        for source in self._sources:
            source.data = None

    def run(self, steps: int) -> None:
        if len(self._segments) == 1:
            self._segments[0].run(steps, 0)
            return
        for step in range(steps):
            for segment in self._segments:
                segment.run(1, step)


class Plan(BasePlan):
    """The CPU's."""

    def __init__(self, operations: list[Operation], compiled: bool) -> None:
        operations = drop_unused(operations)
        super().__init__(operations, allocate(operations))
        self.operations = fuse(operations) if compiled else operations
        self._useful_threads = useful_threads(operations) if compiled else 1
        self.can_use_threads = self._useful_threads > 1
        self._compiled = compiled
        self._threads = 0

    def prepare(self, data: dict[Source, Array], thread_limit: int) -> None:
        threads = min(thread_limit, self._useful_threads)
        if threads != self._threads:
            runs = groupby(self.operations, lambda op: self._compiled and has_kernel(op))
            self._segments = [
                CompiledSegment(list(run), threads) if compiled else ReferenceSegment(list(run))
                for compiled, run in runs
            ]
            self._threads = threads
        super().prepare(data, thread_limit)
