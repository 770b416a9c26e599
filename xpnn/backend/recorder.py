"""Recording a step."""

from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from xpnn.backend.arrays import Array, Shape, get_array_module, to_host
from xpnn.backend.loop import Loop, moving
from xpnn.backend.operations import Gather, Operation, Source
from xpnn.backend.ops import Ops, Parameter
from xpnn.backend.tensor import Tensor


class Recorder(Ops):
    """Lists operations for a `Plan` that will run up to `steps` steps at a time.

    What changes from step to step lives in tables with a row a step, which the caller fills before
    a run and reads after it.
    """

    goes_back_once = True

    def __init__(self, xp: ModuleType, dtype: np.dtype, training: bool, steps: int = 1) -> None:
        super().__init__(xp, dtype, training)
        self.steps = steps
        self.operations: list[Operation] = []
        self.key_tables: list[Array] = []
        self._uploads: list[tuple[np.ndarray, Array]] = []
        self.rates, self.rate = self.table((1, 1), np.float64)
        """The learning rate, for users' layers that take their own steps."""
        self._tensors: dict[int, Tensor] = {}

    def emit(self, operation: Operation) -> None:
        self.operations.append(operation)

    def empty(self, shape: Shape) -> Tensor:
        return Tensor.temporary(shape, self.dtype)

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        return Tensor.of(self.xp.array(values, self.dtype if dtype is None else dtype, order="C"))

    def read(self, parameter: Parameter) -> Tensor:
        array = parameter.value
        if array.dtype == self.dtype and get_array_module(array) is self.xp:
            return self.view(array)
        return self.constant(to_host(array))  # another network's, which is only read

    def view(self, array: Array) -> Tensor:
        """One array always has one buffer, so that its readers and writers can be ordered."""
        if id(array) not in self._tensors:
            self._tensors[id(array)] = Tensor.of(array)
        return self._tensors[id(array)]

    def results(self, shape: Shape, dtype: DTypeLike | None = None) -> tuple[Array, Tensor]:
        """A table on the device, and the tensor that stands for the current step's entry in it."""
        # Kernels may look one step ahead.
        table = self.xp.zeros((self.steps + 1, *shape), self.dtype if dtype is None else dtype)
        return table[:-1], Tensor.by_step(table)

    def table(self, shape: Shape, dtype: DTypeLike | None = None) -> tuple[np.ndarray, Tensor]:
        """As `results`, for a table that the host fills and then sends with `upload`."""
        table, tensor = self.results(shape, dtype)
        if self.xp is np:
            return table, tensor
        on_host = np.zeros(table.shape, table.dtype)
        self._uploads.append((on_host, table))
        return on_host, tensor

    def upload(self, steps: int) -> None:
        for on_host, table in self._uploads:
            # CuPy stages this in pinned memory: the host does not wait, and may refill at once.
            table[:steps] = self.xp.array(on_host[:steps])

    def random_key(self) -> Tensor:
        table, key = self.table((1, 1), np.uint32)
        self.key_tables.append(table)
        return key

    def loop(self, count: int, is_reversed: bool = False) -> Iterator[Callable[[Tensor], Tensor]]:
        first = len(self.operations)
        yield moving
        self.operations[first:] = [Loop(self.operations[first:], count, is_reversed)]

    def gather(self, source: Source, indices: Tensor) -> Tensor:
        out = self.empty((indices.shape[0], source.cols))
        self.emit(Gather(source, indices, out))
        return out
