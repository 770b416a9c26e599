"""A run of launches and cuBLAS calls, for many steps, replayed as one CUDA graph."""

from functools import partial
from typing import Any

import cupy
import numpy as np

from xpnn.backend.arrays import Array
from xpnn.backend.cuda.driver import Driver
from xpnn.backend.cuda.products import Gemm
from xpnn.backend.cuda.schedule import Entry, Repeat, parameters_of, unnested
from xpnn.backend.operations import Source
from xpnn.backend.tensor import Tensor
from xpnn_kernels.cuda.kernel import Late, Parameter, Pointer

_MOST_NODES = 1 << 15  # in all of one segment's graphs


def _value(parameter: Parameter) -> tuple[int, int]:
    """At the first step, and how much it grows with each."""
    match parameter:
        case Pointer(target=Tensor() as tensor):
            size = tensor.dtype.itemsize
            return tensor.buffer.storage.data.ptr + tensor.offset * size, tensor.step_stride * size
        case Pointer(target=Source(data=data)):
            return data.data.ptr, 0
        case Late(name=(Source(data=data), int(axis))):
            return data.strides[axis] // data.dtype.itemsize, 0
    assert isinstance(parameter, int)
    return parameter, 0


class GraphSegment:
    """Each step's launches have the addresses of that step's table rows built in.

    A run is launched piece by piece the first time, which is quicker than a capture and lets cuBLAS
    load its kernels. If the same run comes again, on data in the same place, it becomes a graph.
    """

    uses_graphs = True

    def __init__(
        self, entries: list[Entry], driver: Driver, precision: str, workspace: Array
    ) -> None:
        self.entries, self._driver, self._precision = entries, driver, precision
        self._workspace = workspace
        self._launches = unnested(entries)
        self._functions = {
            id(e): driver.function(e.kernel) for e in self._launches if not isinstance(e, Gemm)
        }
        self._nodes_a_step = sum(
            len(e.times) * len(e.body) if isinstance(e, Repeat) else 1 for e in entries
        )
        targets = (p.target for e in entries for p in parameters_of(e) if isinstance(p, Pointer))
        self._sources = list(dict.fromkeys(t for t in targets if isinstance(t, Source)))
        self._binding: object = None
        self._values: dict[int, np.ndarray] = {}
        self._graphs: dict[tuple[object, int, int], Any] = {}
        self._nodes = 0

    def rebind(self) -> None:
        binding = tuple((source.data.data.ptr, source.data.strides) for source in self._sources)
        if binding != self._binding:
            self._values = {
                id(e): np.array([*map(_value, parameters_of(e))], np.int64).T
                for e in self._launches
            }
            self._binding = binding

    def run(self, steps: int, first: int) -> None:
        key = self._binding, steps, first
        queue = partial(self._queue, range(first, first + steps))
        stream = cupy.cuda.get_current_stream()
        with self._driver.lock:
            if not self.uses_graphs or key not in self._graphs:
                self._remember(key, steps * self._nodes_a_step)
                queue(stream)
                return
            if self._graphs[key] is None:
                self._graphs[key] = self._driver.capture(queue)
        self._graphs[key].launch(stream)

    def _remember(self, key: tuple[object, int, int], nodes: int) -> None:
        if self._nodes + nodes > _MOST_NODES:
            cupy.cuda.get_current_stream().synchronize()  # none is destroyed while it runs
            self._graphs.clear()
            self._nodes = 0
        self._graphs[key] = None
        self._nodes += nodes

    def _queue(self, steps: range, stream: Any) -> None:
        if self._workspace is not None:
            self._driver.blas.direct(stream.ptr, self._workspace.data.ptr)
        self._repeat(self.entries, steps, stream)

    def _repeat(self, entries: list[Entry], steps: range, stream: Any) -> None:
        for step in steps:
            for entry in entries:
                if isinstance(entry, Repeat):
                    self._repeat(entry.body, entry.times, stream)
                    continue
                start, growth = self._values[id(entry)]
                values = start + step * growth
                if isinstance(entry, Gemm):
                    self._driver.blas.multiply(entry, values.tolist(), self._precision)
                else:
                    # Every parameter is eight bytes, so an address can travel as an int64.
                    function = self._functions[id(entry)]
                    function((entry.blocks,), (entry.kernel.threads,), tuple(values), stream=stream)
