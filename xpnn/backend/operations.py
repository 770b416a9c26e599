"""The operations that a step is made of, each with its reference form in plain array code.

The reference forms are the oracle for the kernels, and what runs where there is no kernel.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from xpnn.backend.arrays import Array, beside, get_array_module
from xpnn_kernels.expression import Operand, Trace, trace
from xpnn_kernels.formulas import Formula

Value: TypeAlias = Any
"""A `Tensor` while a step is being recorded, and an array when operations run at once."""

Resolve: TypeAlias = Callable[[Value], Array]


class Operation(ABC):
    @property
    @abstractmethod
    def reads(self) -> tuple[Value, ...]: ...

    @property
    @abstractmethod
    def writes(self) -> tuple[Value, ...]: ...

    @property
    def work(self) -> int:
        """Its rough cost, in multiply-adds."""
        return 4 * sum(value.size for value in self.writes)

    @abstractmethod
    def reference(self, array: Resolve) -> None:
        """Do the work. `array` gives the memory behind each value."""


@dataclass(eq=False)
class Source:
    """A place for a data set of any real dtype and strides, one sample a row."""

    dtype: np.dtype
    cols: int
    is_sparse: bool = False
    """Whether it is a SciPy matrix of compressed rows."""
    data: Array = None


@dataclass(eq=False)
class Gather(Operation):
    """out[i] = source[indices[i]], converted to out's dtype."""

    source: Source
    indices: Value
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.indices,)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.out,)

    def reference(self, array: Resolve) -> None:
        rows = self.source.data[array(self.indices)[:, 0]]
        array(self.out)[...] = rows.toarray() if self.source.is_sparse else rows


@dataclass(eq=False)
class Matmul(Operation):
    """out = a @ b + bias, for matrices that are each contiguous along one axis."""

    a: Value
    b: Value
    bias: Value | None
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.a, self.b) if self.bias is None else (self.a, self.b, self.bias)

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.out,)

    @property
    def work(self) -> int:
        return self.out.size * self.a.shape[-1]

    def reference(self, array: Resolve) -> None:
        out = array(self.out)
        get_array_module(out).matmul(array(self.a), array(self.b), out=out)
        if self.bias is not None:
            out += array(self.bias)


def trace_of(formula: Formula, inputs: tuple[Value, ...], per_row: tuple[Value, ...]) -> Trace:
    operands = [Operand(value.dtype, False) for value in inputs]
    return trace(formula, (*operands, *(Operand(value.dtype, True) for value in per_row)))


@dataclass(eq=False)
class Map(Operation):
    """outputs = formula(*inputs, *per_row), over the rows of matrices.

    `inputs` are (rows, cols) and `per_row` are (rows, 1). Either may have one row, for all rows.
    """

    formula: Formula
    inputs: tuple[Value, ...]
    per_row: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.inputs + self.per_row

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.outputs

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs[0].shape[0], self.inputs[0].shape[1]

    @cached_property
    def trace(self) -> Trace:
        return trace_of(self.formula, self.inputs, self.per_row)

    def reference(self, array: Resolve) -> None:
        with np.errstate(all="ignore"):
            _store(self.formula(*map(array, self.reads)), self.outputs, array)


@dataclass(eq=False)
class HostCall(Operation):
    """outputs = function(*inputs), in Python. The function may keep or change its arguments."""

    function: Callable[..., Any]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.inputs

    @property
    def writes(self) -> tuple[Value, ...]:
        return self.outputs

    def reference(self, array: Resolve) -> None:
        _store(self.function(*[array(value).copy() for value in self.inputs]), self.outputs, array)


def _store(results: Any, outputs: tuple[Value, ...], array: Resolve) -> None:
    results = results if isinstance(results, tuple) else (results,)
    for output, result in zip(outputs, results, strict=True):
        out = array(output)
        # A user's code may answer with NumPy on a GPU, or the other way about.
        out[...] = result if np.isscalar(result) else beside(result, out)
