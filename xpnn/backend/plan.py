"""A recorded step, given memory and ready to replay."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Protocol

import numpy as np

from xpnn.backend.arena import Workspace, allocate
from xpnn.backend.arrays import Array
from xpnn.backend.cpu.segment import CompiledSegment, WholeStep, has_kernel, useful_threads
from xpnn.backend.cpu.widening import widen
from xpnn.backend.fusion import drop_unused, fuse
from xpnn.backend.lookups import regroup_lookups
from xpnn.backend.operations import Gather, Operation, Source
from xpnn.backend.sparse import SparseMatmul, with_sparse_products
from xpnn.backend.tensor import Tensor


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


class BasePlan:
    """Runs of operations that have kernels are compiled; the rest run as their reference forms."""

    can_use_threads = False

    def __init__(self, operations: list[Operation], arena: Array) -> None:
        self.arena = arena
        readers = (op for op in operations if isinstance(op, Gather | SparseMatmul))
        self._sources = list(dict.fromkeys(op.source for op in readers))
        self._segments: list[Segment] = []

    @property
    def nbytes(self) -> int:
        """Of the memory that would be freed with it."""
        return self.arena.nbytes

    def prepare(self, data: dict[Source, Array], thread_limit: int) -> None:
        """Bind each source to its data, until `release`."""
        for source in self._sources:
            array = data[source]
            # Kernels trust these.
            assert array.dtype == source.dtype
            assert array.shape[1:] == (source.cols,)
            assert not source.is_mostly_zeros or array.indices.dtype == np.int32
            source.data = array
        for segment in self._segments:
            segment.rebind()

    def release(self) -> None:
        for source in self._sources:
            source.data = None

    def run(self, steps: int, first: int = 0) -> None:
        if len(self._segments) == 1:
            self._segments[0].run(steps, first)
            return
        for step in range(first, first + steps):
            for segment in self._segments:
                segment.run(1, step)

    def first_step(self) -> Callable[[], None]:
        """`run(1)` with the least overhead, until it is prepared for another count of threads."""
        match self._segments:
            case [CompiledSegment(program=program)] if program.parts == 1:
                return program.run_once
        return partial(self.run, 1)


class Plan(BasePlan):
    """The CPU's."""

    def __init__(
        self, operations: list[Operation], compiled: bool, workspace: Workspace | None = None
    ) -> None:
        operations = with_sparse_products(operations)
        operations = drop_unused(regroup_lookups(operations) if compiled else operations)
        self.operations = widen(fuse(operations)) if compiled else operations
        arena = allocate(self.operations, workspace or Workspace(), reuses=compiled)
        super().__init__(operations, arena)
        self._shares_arena = workspace is not None
        self._useful_threads = useful_threads(operations) if compiled else 1
        self.can_use_threads = self._useful_threads > 1
        self._compiled = compiled
        self._threads = 0

    @property
    def nbytes(self) -> int:
        kernels = sum(one.nbytes for one in self._segments if isinstance(one, CompiledSegment))
        return kernels + (0 if self._shares_arena else self.arena.nbytes)

    def prepare(self, data: dict[Source, Array], thread_limit: int) -> None:
        threads = min(thread_limit, self._useful_threads)
        if threads != self._threads:
            step = WholeStep(self.operations, threads)
            runs = groupby(self.operations, lambda op: self._compiled and has_kernel(op))
            self._segments = [
                CompiledSegment(list(run), step) if compiled else ReferenceSegment(list(run))
                for compiled, run in runs
            ]
            self._threads = threads
        super().prepare(data, thread_limit)
