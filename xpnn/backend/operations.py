"""The operations that a step is made of, each with its reference form in plain array code.

The reference forms are the oracle for the kernels, and what runs where there is no kernel.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np

from xpnn.backend.arrays import Array, beside, get_array_module
from xpnn.backend.views import Value
from xpnn_kernels.expression import Operand, Trace, trace
from xpnn_kernels.formulas import Formula, as_tuple

Resolve: TypeAlias = Callable[[Value], Array]

LONGEST_CHAIN, PRODUCT_RUN = 1024, 256
"""A deeper product than the first is summed in runs of the second, which are added in float64."""


class Operation(ABC):
    is_a_call: ClassVar[bool] = False
    """Whether it calls code that no kernel could stand in for."""

    @property
    @abstractmethod
    def reads(self) -> tuple[Value, ...]: ...

    @property
    def writes(self) -> tuple[Value, ...]:
        return (self.out,)  # type: ignore[attr-defined]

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
    is_mostly_zeros: bool = False
    """Whether products should take those as they are. Their indices are then int32."""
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

    def reference(self, array: Resolve) -> None:
        rows = self.source.data[array(self.indices)[:, 0]]
        array(self.out)[...] = rows.toarray() if self.source.is_sparse else rows


@dataclass(eq=False)
class Copy(Operation):
    """out = source, for one shape and any strides."""

    source: Value
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.source,)

    def reference(self, array: Resolve) -> None:
        array(self.out)[...] = array(self.source)


@dataclass(eq=False)
class Lookup(Operation):
    """out[i] = table[tokens[i]]. Tokens are a column of floats, and are clipped to the table."""

    table: Value
    tokens: Value
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.table, self.tokens

    def reference(self, array: Resolve) -> None:
        table = array(self.table)
        array(self.out)[...] = table[row_numbers(array(self.tokens), len(table))]


@dataclass(eq=False)
class ScatterAdd(Operation):
    """The gradient of `Lookup`'s table: out[t] is the sum of the rows whose token is t."""

    rows: Value
    tokens: Value
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.rows, self.tokens

    def reference(self, array: Resolve) -> None:
        out = array(self.out)
        xp, numbers = get_array_module(out), row_numbers(array(self.tokens), len(out))
        totals = xp.zeros(out.shape, np.float64)
        xp.add.at(totals, numbers, array(self.rows).astype(np.float64))
        out[...] = totals


def row_numbers(tokens: Array, count: int) -> Array:
    return get_array_module(tokens).nan_to_num(tokens[:, 0]).clip(0, count - 1).astype(np.int64)


@dataclass(eq=False)
class Product(Operation):
    """out = a @ b + bias. The subclasses say what a and b may be."""

    a: Value
    b: Value
    bias: Value | None
    out: Value
    may_round: bool = False
    """Whether the CPU may round a and b to bfloat16."""
    repeats_b: bool = False
    """A promise that many products of the step have this b, and that it does not change between."""
    sums_rows: bool = False
    """A promise that a is one row of ones."""
    trusts_b: bool = False
    """A promise that NaN or infinity in b is found elsewhere, so a skipped zero cannot hide it."""

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.a, self.b) if self.bias is None else (self.a, self.b, self.bias)

    @property
    def depth(self) -> int:
        return self.a.shape[-1]

    @property
    def work(self) -> int:
        return self.out.size * self.depth

    def matrix(self, array: Resolve) -> Array:
        return array(self.a)

    def reference(self, array: Resolve) -> None:
        a, b, out = self.matrix(array), array(self.b), array(self.out)
        if self.sums_rows:
            out[...] = b.sum(axis=0, dtype=np.float64)
        elif self.depth <= LONGEST_CHAIN:
            get_array_module(out).matmul(a, b, out=out)
        else:
            totals = get_array_module(out).zeros(out.shape, np.float64)
            for k in range(0, self.depth, PRODUCT_RUN):
                totals += a[..., k : k + PRODUCT_RUN] @ b[..., k : k + PRODUCT_RUN, :]
            out[...] = totals
        if self.bias is not None:
            out += array(self.bias)


@dataclass(eq=False)
class Matmul(Product):
    """Of two matrices, each contiguous along one axis."""

    def __post_init__(self) -> None:
        rows, cols = self.out.shape
        assert (self.a.shape[0], *self.b.shape) == (rows, self.depth, cols)  # kernels trust this


class BatchedMatmul(Product):
    """Of two stacks of such matrices, with no bias. The stacking axes have any strides."""


def trace_of(formula: Formula, inputs: tuple[Value, ...], per_row: tuple[Value, ...]) -> Trace:
    operands = [Operand(value.dtype, False) for value in inputs]
    return trace(formula, (*operands, *(Operand(value.dtype, True) for value in per_row)))


@dataclass(eq=False)
class FormulaOperation(Operation):
    """Runs formula(*inputs, *per_row) over matrices whose rows are contiguous.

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
        return max(value.shape[0] for value in self.reads), self.inputs[0].shape[1]

    @cached_property
    def trace(self) -> Trace:
        return trace_of(self.formula, self.inputs, self.per_row)

    @property
    def work(self) -> int:
        return 4 * math.prod(self.shape) * len(self.outputs)

    def _results(self, array: Resolve) -> tuple[Array, ...]:
        with np.errstate(all="ignore"):
            return as_tuple(self.formula(*map(array, self.reads)))


class Map(FormulaOperation):
    """The outputs are the formula's results."""

    def reference(self, array: Resolve) -> None:
        _store(self._results(array), self.outputs, array)


class SumColumns(FormulaOperation):
    """Each output is one row: the sum of the rows of an elementwise formula's result."""

    def reference(self, array: Resolve) -> None:
        sums = tuple(result.sum(axis=0, dtype=np.float64) for result in self._results(array))
        _store(sums, self.outputs, array)


class ForeignCall(Operation):
    """Work that the CPU leaves to a library's C function, such as MPI's all-reduce."""

    @abstractmethod
    def in_c(self) -> list[int]:
        """The function's address, and then its arguments."""


@dataclass(eq=False)
class HostCall(Operation):
    """outputs = function(*inputs), in Python. The function may keep or change its arguments."""

    is_a_call = True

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
    for output, result in zip(outputs, as_tuple(results), strict=True):
        out = array(output)
        # A user's code may answer with NumPy on a GPU, or the other way about.
        out[...] = result if np.isscalar(result) else beside(result, out)
