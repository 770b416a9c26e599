"""NumPy's arithmetic on a graph's edges, so that a formula of `predict` writes its own nodes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike
from onnx import helper

from xpnn.io.onnx.graph import Edge, Graph

TEXT, TRUTH, WHOLE, DOUBLE = map(np.dtype, (object, bool, np.int64, np.float64))

_NODES = {
    **{name: name.title() for name in ("add", "exp", "log", "sin", "floor", "sqrt", "sign")},
    **{name: name[:3].title() for name in ("subtract", "multiply", "divide", "negative")},
    **{name: name[:3].title() for name in ("absolute", "minimum", "maximum")},
    "matmul": "MatMul",
    "power": "Pow",
}
_TESTS = {
    **{name: name.title() for name in ("less", "greater", "equal")},
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
    "isnan": "IsNaN",
    "isinf": "IsInf",
    "invert": "Not",
    "bitwise_and": "And",
    "bitwise_or": "Or",
}


class Term(NDArrayOperatorsMixin):
    """A number or an array beside it takes its dtype."""

    def __init__(self, graph: Graph, edge: Edge, dtype: DTypeLike) -> None:
        self.graph, self.edge, self.dtype = graph, edge, np.dtype(dtype)

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> "Term":
        if isinstance(values, Term):
            return values
        dtype = self.dtype if dtype is None else dtype
        return Term(self.graph, self.graph.constant(values, dtype), dtype)

    def node(
        self, kind: str, *others: Any, dtype: DTypeLike | None = None, **options: Any
    ) -> "Term":
        """With this as its first input."""
        edges = [self.constant(other).edge for other in others]
        edge = self.graph.add(kind, self.edge, *edges, **options)
        return Term(self.graph, edge, self.dtype if dtype is None else dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__
        if method != "__call__" or options:
            return NotImplemented
        if name == "expit":  # ONNX Runtime's Sigmoid loses small results
            return 1 / (1 + np.exp(-self))
        first, *others = map(self.constant, inputs)
        if name in _TESTS:
            return first.node(_TESTS[name], *others, dtype=TRUTH)
        return first.node(_NODES[name], *others) if name in _NODES else NotImplemented

    def where(self, then: Any, otherwise: Any) -> "Term":
        """As `np.where`, with this as the condition. One of the two must be a term."""
        like = then if isinstance(then, Term) else otherwise
        return self.node("Where", like.constant(then), like.constant(otherwise), dtype=like.dtype)

    def astype(self, dtype: DTypeLike) -> "Term":
        if np.dtype(dtype) == self.dtype:
            return self
        return self.node("Cast", dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def columns(self, places: Any) -> "Term":
        """As `matrix[:, places]`."""
        rank = 1 + np.ndim(places)
        return self.node("Gather", self.constant(places, WHOLE), axis=1, rank=rank)

    def as_matrix(self) -> "Term":
        """A vector becomes a column."""
        if self.edge.rank > 1:
            return self
        return self.node("Unsqueeze", self.constant([1], WHOLE), rank=2)

    def unless(self, is_faulty: "Term", fault: str) -> "Term":
        """Itself; but a run fails, at a node that is named for the fault, if there is any."""
        faults = is_faulty.astype(WHOLE).node("ReduceSum", keepdims=0, rank=0)
        zero = self.constant([0]).node("Gather", faults, rank=0, label=fault)
        return self + zero


def side_by_side(parts: Sequence[Term]) -> Term:
    """As `np.column_stack`."""
    first, *others = (part.as_matrix() for part in parts)
    return first.node("Concat", *others, axis=1) if others else first
