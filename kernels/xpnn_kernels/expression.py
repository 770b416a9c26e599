"""Tracing: call a NumPy formula on stand-ins to learn what it computes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from xpnn_kernels.formulas import Formula, as_tuple

COMPARISONS = {
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "equal": "==",
}
REDUCTIONS = {"sum": "add", "max": "maximum"}


class Operand(NamedTuple):
    dtype: np.dtype
    per_row: bool
    """One value for a whole row, as against one for each element."""


class Expression(NDArrayOperatorsMixin):
    """A value in a formula: the NumPy operation `op`, applied to `args`.

    The leaves are "input", whose `value` is its position, and "constant".
    """

    def __init__(
        self,
        op: str,
        args: tuple["Expression", ...],
        dtype: DTypeLike,
        per_row: bool | None = None,
        value: Any = None,
    ) -> None:
        self.op, self.args, self.dtype, self.value = op, args, np.dtype(dtype), value
        self.per_row: bool = all(arg.per_row for arg in args) if per_row is None else per_row

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        operands = _of_one_dtype(args)
        name = ufunc.__name__
        return Expression(name, operands, bool if name in COMPARISONS else operands[0].dtype)

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, options: Any
    ) -> Any:
        name = function.__name__
        if name == "where":
            choices = _of_one_dtype(args[1:])
            return Expression(name, (args[0], *choices), choices[0].dtype)
        if name in REDUCTIONS and options == {"axis": -1, "keepdims": True}:
            return Expression(name, args, self.dtype, per_row=True)
        return NotImplemented

    def astype(self, dtype: DTypeLike) -> "Expression":
        return Expression("astype", (self,), dtype)

    def view(self, dtype: DTypeLike) -> "Expression":
        return Expression("view", (self,), dtype)

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on its values; use np.where")


def _of_one_dtype(args: Iterable[Any]) -> tuple[Expression, ...]:
    """Literals take their neighbour's dtype, so float32 arithmetic stays float32."""
    (dtype,) = {arg.dtype for arg in args if isinstance(arg, Expression)}
    return tuple(
        arg if isinstance(arg, Expression) else Expression("constant", (), dtype, value=arg)
        for arg in args
    )


@dataclass(frozen=True, eq=False)
class Trace:
    """A formula's outputs, as expressions of its inputs."""

    name: str
    inputs: tuple[Expression, ...]
    outputs: tuple[Expression, ...]

    @cached_property
    def nodes(self) -> list[Expression]:
        """Every expression, after those that it reads."""
        ordered: dict[int, Expression] = {}

        def visit(node: Expression) -> None:
            if id(node) not in ordered:
                for arg in node.args:
                    visit(arg)
                ordered[id(node)] = node

        for node in self.inputs + self.outputs:
            visit(node)
        return list(ordered.values())

    @cached_property
    def reductions(self) -> list[Expression]:
        return [node for node in self.nodes if node.op in REDUCTIONS]

    @cached_property
    def by_pass(self) -> list[list[Expression]]:
        """The nodes, grouped by how many reductions in turn it takes to know them."""
        turns: dict[int, int] = {}
        for node in self.nodes:
            before = max((turns[id(arg)] for arg in node.args), default=0)
            turns[id(node)] = before + (node.op in REDUCTIONS)
        count = max(turns.values()) + 1
        return [[node for node in self.nodes if turns[id(node)] == turn] for turn in range(count)]

    @cached_property
    def is_elementwise(self) -> bool:
        return not self.reductions and not any(node.per_row for node in self.outputs)

    def __repr__(self) -> str:
        """The whole computation: traces that read the same compile to the same kernel."""
        number = {id(node): index for index, node in enumerate(self.nodes)}
        steps = [
            (node.op, [number[id(arg)] for arg in node.args], node.dtype, node.per_row, node.value)
            for node in self.nodes
        ]
        return f"{steps} -> {[number[id(node)] for node in self.outputs]}"


@cache
def trace(formula: Formula, operands: tuple[Operand, ...]) -> Trace:
    inputs = tuple(
        Expression("input", (), dtype, per_row, value=position)
        for position, (dtype, per_row) in enumerate(operands)
    )
    return Trace(formula.__name__, inputs, as_tuple(formula(*inputs)))
