"""What a layer is written against."""

from __future__ import annotations  # or they would import numpy.random

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from xpnn.backend.arrays import Shape, beside, to_host
from xpnn.backend.operations import (
    BatchedMatmul,
    Copy,
    FormulaOperation,
    HostCall,
    Map,
    Matmul,
    Operation,
    SumColumns,
    trace_of,
)
from xpnn.backend.views import Value, as_matrix, is_contiguous, memory_order, undo_transpose
from xpnn_kernels.formulas import Formula, arithmetic, as_tuple


def _fitting(op: FormulaOperation) -> FormulaOperation:
    """Kernels trust the shapes, and would read past an operand that is too small."""
    rows, cols = op.shape
    wanted = [cols] * len(op.inputs) + [1] * len(op.per_row)
    fits = all(v.shape in ((rows, n), (1, n)) for v, n in zip(op.reads, wanted, strict=True))
    height = rows if isinstance(op, Map) else 1
    results = [(height, 1 if node.per_row else cols) for node in op.trace.outputs]
    if not fits or [value.shape for value in op.outputs] != results:
        shapes = [value.shape for value in op.reads + op.writes]
        raise ValueError(f"a formula along rows cannot take operands of shapes {shapes}")
    return op


class Parameter(Protocol):
    """An array that is trained."""

    shape: Shape

    @property
    def value(self) -> Any: ...


class Ops(ABC):
    """Operations on one array module and dtype. Subclasses run them, or record them."""

    rate: Value
    goes_back_once = False
    """Whether a layer's way back may overwrite what it needs, since it is not taken again."""

    def __init__(self, xp: ModuleType, dtype: np.dtype, training: bool) -> None:
        self.xp, self.dtype, self.training = xp, dtype, training
        self.gradients: dict[Any, Value] = {}
        self.gradient_counts: dict[Any, Value] = {}
        """For a parameter that a step may leave out: how many gradients it was given."""
        self.frozen: Mapping[int, Any] = {}
        """The layers that training must not change, by `id`."""
        self.rate_scales: Mapping[int, float] = {}
        """Likewise those whose learning rate is scaled."""
        self.may_round = False
        self.lanes = 0
        """How many elements a vector holds, where the CPU's kernels will run."""
        self.input_is_sparse = False
        """Whether the network's input was given as a sparse matrix."""
        self.checked_input: Value = None
        """The network's input, if its first layer has already seen that it is valid."""
        self.mask: Value = None
        """For padded sequences: (n, length, 1), with 1 where a step counts and 0 elsewhere."""
        self.carried: Any = None
        """A `Carried`, if this call goes on from a state."""

    @abstractmethod
    def emit(self, operation: Operation) -> None: ...

    @abstractmethod
    def empty(self, shape: Shape) -> Value: ...

    def zeros(self, shape: Shape) -> Value:
        """What no step writes to stays zero."""
        return self.constant(np.broadcast_to(0, shape))

    @abstractmethod
    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Value: ...

    @abstractmethod
    def read(self, parameter: Parameter) -> Value: ...

    @abstractmethod
    def random_key(self) -> Value:
        """A uint32 that is new for each call and each step."""

    def scalar(self, value: float, dtype: DTypeLike | None = None) -> Value:
        return self.constant([[value]], dtype)

    def row_numbers(self, count: int) -> Value:
        """Of a matrix of noise, for the hash that makes it."""
        return self.constant(np.arange(count)[:, None], np.uint32)

    def over_ranks(self, *numbers: Value) -> Sequence[Value]:
        """Each one's sum over all the processes that share this batch."""
        return numbers

    def write(self, parameter: Parameter, value: Value) -> None:
        """Set a statistic that a layer keeps."""
        self.copy(value, self.read(parameter).reshape(*value.shape))

    def copy(self, value: Value, out: Value) -> None:
        if is_contiguous(value) and is_contiguous(out):
            self.map(arithmetic.copy, value, out=[out])  # a formula can join the product before it
        else:
            self.emit(Copy(value, out))

    def contiguous(self, value: Value) -> Value:
        if is_contiguous(value):
            return value
        out = self.empty(value.shape)
        self.emit(Copy(value, out))
        return out

    def rows(self, value: Value) -> Value:
        """As a matrix with contiguous rows, which are its last axis."""
        return value if value.ndim == 2 else as_matrix(self.contiguous(value))

    def matmul(self, a: Value, b: Value, bias: Value | None = None, **hints: bool) -> Value:
        """`hints` are `Product`'s.

        In training, b is weights or an error that reaches a bias, and `fit` checks both of those.
        """
        out = self.empty((a.shape[0], b.shape[1]))
        bias = None if bias is None else as_matrix(bias)
        self.emit(Matmul(a, b, bias, out, self.may_round, trusts_b=self.training, **hints))
        return out

    def batched_matmul(self, a: Value, b: Value, out: Value | None = None) -> Value:
        out = self.empty((*a.shape[:-1], b.shape[-1])) if out is None else out
        self.emit(BatchedMatmul(a, b, None, out))
        return out

    def sum_rows(self, matrix: Value) -> Value:
        return self.matmul(self.constant(np.ones((1, matrix.shape[0]))), matrix, sums_rows=True)

    def map(
        self,
        formula: Formula,
        *inputs: Value,
        per_row: Sequence[Value] = (),
        out: Sequence[Value | None] = (),
    ) -> Any:
        """Run a formula along the last axis. Returns its result, or a tuple if it has several.

        The formula is given `inputs`, then `per_row`: values that hold for a whole row, or for all
        rows. `out` may name where the first results go.
        """
        matrices, columns = tuple(map(self.rows, inputs)), tuple(map(as_matrix, per_row))
        leading = max((*inputs, *per_row), key=lambda value: value.size // value.shape[-1]).shape
        results = []
        for position, node in enumerate(trace_of(formula, matrices, columns).outputs):
            given = out[position] if position < len(out) else None
            shape = (*leading[:-1], 1 if node.per_row else inputs[0].shape[-1])
            results.append(self.empty(shape) if given is None else given)
        self.emit(_fitting(Map(formula, matrices, columns, tuple(map(as_matrix, results)))))
        return results[0] if len(results) == 1 else tuple(results)

    def map_alike(self, formula: Formula, *inputs: Value) -> Any:
        """As `map`, for inputs of one shape. Where it can, it keeps the last one's memory order."""
        if not trace_of(formula, inputs, ()).is_elementwise:
            return self.map(formula, *inputs)
        order = memory_order(inputs[-1])
        moved = as_tuple(self.map(formula, *(x.transpose(*order) for x in inputs)))
        results = tuple(undo_transpose(result, order) for result in moved)
        return results[0] if len(results) == 1 else results

    def sum_columns(self, formula: Formula, *inputs: Value, per_row: Sequence[Value] = ()) -> Any:
        """As `map` of an elementwise formula, with each result's rows summed into one."""
        matrices, columns = tuple(map(self.rows, inputs)), tuple(map(as_matrix, per_row))
        count = len(trace_of(formula, matrices, columns).outputs)
        results = tuple(self.empty((1, inputs[0].shape[-1])) for _ in range(count))
        self.emit(_fitting(SumColumns(formula, matrices, columns, results)))
        return results[0] if count == 1 else results

    def call(self, function: Callable[..., Any], *inputs: Value, shapes: Sequence[Shape]) -> Any:
        """Run Python on copies of `inputs`, for results of these shapes. Returns as `map` does."""
        results = tuple(self.empty(shape) for shape in shapes)
        self.emit(HostCall(function, inputs, results))
        return results[0] if len(results) == 1 else results

    def loop(self, count: int, is_reversed: bool = False) -> Iterator[Callable[[Value], Value]]:
        """`for at in ops.loop(length):` repeats its body, in which `at(x)` is `x[:, time]`.

        A recorder goes round only once, so the body must keep to the rules of `Loop`.
        """
        for time in reversed(range(count)) if is_reversed else range(count):
            yield itemgetter((slice(None), time))

    def add_gradient(
        self, parameter: Parameter, gradient: Value, count: Value | None = None
    ) -> None:
        """A parameter that is used twice gets the sum. `count` is 0 in a step that has none."""
        gradient = self.contiguous(gradient).reshape(*parameter.shape or (1,))
        earlier = self.gradient_counts.pop(parameter, None)
        if parameter in self.gradients:
            gradient = self.map(arithmetic.add, self.gradients[parameter], gradient)
            is_optional = count is not None and earlier is not None
            count = self.map(arithmetic.add, earlier, count) if is_optional else None
        self.gradients[parameter] = gradient
        if count is not None:
            self.gradient_counts[parameter] = count


class Immediate(Ops):
    """Runs each operation's reference form at once, on arrays."""

    def __init__(
        self,
        xp: ModuleType,
        dtype: np.dtype,
        training: bool,
        random: Callable[[], np.random.Generator],
    ) -> None:
        super().__init__(xp, dtype, training)
        self._random = random
        self.rate = np.zeros((1, 1))

    def emit(self, operation: Operation) -> None:
        operation.reference(lambda array: array)

    def empty(self, shape: Shape) -> Value:
        return self.xp.empty(shape, self.dtype)

    def constant(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        values = to_host(values) if self.xp is np else values
        return self.xp.asarray(values, self.dtype if dtype is None else dtype, order="C")

    def read(self, parameter: Parameter) -> Value:
        return self.constant(parameter.value)

    def write(self, parameter: Parameter, value: Value) -> None:
        parameter.value[...] = beside(value.reshape(parameter.shape), parameter.value)

    def random_key(self) -> Value:
        return self.scalar(int(self._random().integers(2**32)), np.uint32)
