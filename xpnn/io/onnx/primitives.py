"""Each of the tracer's primitives as ONNX nodes."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from xpnn.io.onnx.graph import Edge, Graph, Port
from xpnn.io.onnx.layers import attended, chain
from xpnn.io.onnx.listing import Listing, Step
from xpnn.io.onnx.rows import Formula, Ramp, shape_at

WHOLE, TRUTH = np.dtype(np.int64), np.dtype(bool)
_LEAST_NOISE = 2.0**-24

_COMPARISONS = {
    "less": "Less",
    "less_equal": "LessOrEqual",
    "greater": "Greater",
    "greater_equal": "GreaterOrEqual",
    "equal": "Equal",
}
_ONE_NODE = {
    **{op: op.title() for op in ("add", "relu", "sign", "sqrt", "exp", "log", "sin", "cos")},
    **{op: op.title() for op in ("tanh", "pow", "softmax")},
    **{op: op[:3].title() for op in ("subtract", "multiply", "divide", "negative", "absolute")},
    "maximum": "Max",
    "minimum": "Min",
    **_COMPARISONS,
}

Op = Callable[..., Edge]


def _expm1(op: Op, x: Edge) -> Edge:
    half = op("Tanh", op("Mul", x, 0.5))
    near_zero = op("Div", op("Add", half, half), op("Sub", 1, half))
    return op("Where", op("Less", op("Abs", x), 0.5), near_zero, op("Sub", op("Exp", x), 1))


def _log1p(op: Op, x: Edge) -> Edge:
    """The ratio makes up for what adding one rounds off."""
    kept = op("Sub", total := op("Add", x, 1), 1)
    ratio = op("Where", op("Less", x, 1), op("Div", x, kept), 1)
    return op("Where", op("Equal", kept, 0), x, op("Mul", op("Log", total), ratio))


def _logaddexp(op: Op, a: Edge, b: Any) -> Edge:
    gap = op("Where", op("Equal", a, b), 0, op("Abs", op("Sub", a, b)))
    return op("Add", op("Max", a, b), _log1p(op, op("Exp", op("Neg", gap))))


# ONNX Runtime's own Sigmoid and Softplus lose small results, whose logarithm the code may take.
_SPELLED_OUT: dict[str, Callable[..., Edge]] = {
    "expm1": _expm1,
    "log1p": _log1p,
    "logaddexp": _logaddexp,
    "softplus": lambda op, x: _logaddexp(op, x, 0),
    "sigmoid": lambda op, x: op("Reciprocal", op("Add", op("Exp", op("Neg", x)), 1)),
    "normal_cdf": lambda op, x: op("Mul", op("Add", op("Erf", op("Mul", x, 0.5**0.5)), 1), 0.5),
    "erfc": lambda op, x: op("Sub", 1, op("Erf", x)),
}


class Writer:
    """A trace holds everything as floats. Here indices are int64, to be exact in any batch."""

    def __init__(self, graph: Graph, inputs: Sequence[Port]) -> None:
        self._graph, self._inputs = graph, inputs
        self._dtypes = {port.edge: port.dtype for port in inputs}
        """Of each edge that may not hold floats."""
        self._masks: dict[Edge, Edge | None] = {}

    def write(self, listing: Listing, dtypes: Sequence[np.dtype]) -> list[Edge]:
        edges: list[Edge] = []
        for step in listing.steps:
            args = [edges[arg] for arg in step.args]
            if step.op in _ONE_NODE:
                edges.append(self._op(_ONE_NODE[step.op], *self._alike(step, *args)))
            elif step.op in _SPELLED_OUT:
                edges.append(_SPELLED_OUT[step.op](self._op, *self._alike(step, *args)))
            else:
                edges.append(getattr(self, f"_{step.op}")(step, *args))
        return [self._as(edges[p], dtype) for p, dtype in zip(listing.outputs, dtypes, strict=True)]

    def _dtype(self, x: Edge) -> np.dtype:
        return self._dtypes.get(x, self._graph.dtype)

    def _typed(self, x: Edge, dtype: np.dtype) -> Edge:
        self._dtypes[x] = dtype
        return x

    def _as(self, x: Any, dtype: np.dtype) -> Edge:
        if not isinstance(x, Edge):
            return self._typed(self._graph.constant(x, dtype), dtype)
        if self._dtype(x) == dtype:
            return x
        cast = self._graph.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))
        return self._typed(cast, dtype)

    def _held(self, step: Step) -> np.dtype:
        return self._graph.dtype if step.kind == "f" else WHOLE

    def _alike(self, step: Step, *args: Edge) -> list[Edge]:
        has_floats = any(self._dtype(x).kind == "f" for x in args)
        return [self._as(x, self._graph.dtype if has_floats else self._held(step)) for x in args]

    def _op(self, kind: str, *args: Any, **options: Any) -> Edge:
        """A node that has the dtype of its first operand, which any number is given too."""
        operands = [x for x in args[kind == "Where" :] if isinstance(x, Edge)]
        dtype = self._dtype(operands[0])
        result = self._graph.add(
            kind, *(x if isinstance(x, Edge) else self._as(x, dtype) for x in args), **options
        )
        return self._typed(result, TRUTH if kind in _COMPARISONS.values() else dtype)

    @cached_property
    def _rows(self) -> Edge:
        return self._typed(self._graph.size(self._inputs[0].edge, 0), WHOLE)

    def _numbers(self, numbers: Any, dtype: np.dtype = WHOLE) -> Edge:
        if not isinstance(numbers, Formula):
            return self._as(numbers, dtype)
        *lower, highest = numbers.coefficients
        while lower and not highest.any():
            highest = lower.pop()
        total = self._as(highest, WHOLE)
        for term in reversed(lower):
            total = self._op("Mul", total, self._rows)
            total = self._op("Add", total, term) if term.any() else total
        total = self._as(total, dtype)
        total = total if numbers.power == 1 else self._op("Pow", total, numbers.power)
        return total if numbers.scale is None else self._op("Mul", total, numbers.scale)

    def _part(self, numbers: Any, key: Any) -> Edge:
        """Of a shape or a window."""
        if isinstance(numbers, Formula):
            return self._numbers(Formula(numbers.coefficients[..., key]))
        return self._numbers(numbers[..., key])

    def _zeros(self, step: Step) -> Edge:
        zero, shape = numpy_helper.from_array(np.zeros(1, self._graph.dtype)), step.shape
        return self._graph.add(
            "ConstantOfShape", self._numbers(shape), rank=_rank(step), value=zero
        )

    def _input(self, step: Step) -> Edge:
        port = self._inputs[step.setting]
        x = self._as(port.edge, port.dtype if step.kind != "f" else self._graph.dtype)
        return x if shape_at(step, 2)[1:].tolist() == port.sizes[1:] else self._reshape(step, x)

    def _parameter(self, step: Step) -> Edge:
        return self._graph.read(step.setting)[0]

    def _constant(self, step: Step) -> Edge:
        dtype = self._held(step)
        if not isinstance(step.numbers, Ramp):
            return self._numbers(step.numbers, dtype)
        values = self._numbers(step.numbers.corner, dtype)
        for axis, slope in step.numbers.slopes.items():
            places = self._graph.range(self._part(step.shape, axis))
            places = self._graph.reshape(places, -1, *[1] * (_rank(step) - 1 - axis))
            places = self._as(self._typed(places, WHOLE), dtype)
            values = self._op("Add", values, self._op("Mul", places, self._numbers(slope, dtype)))
        return self._broadcast(step, values)

    def _uniform(self, step: Step) -> Edge:
        bounds = {"low": _LEAST_NOISE, "high": 1 - _LEAST_NOISE}
        return self._op("RandomUniformLike", self._zeros(step), **bounds)

    def _dropout(self, step: Step, x: Edge) -> Edge:
        kept = self._op("Div", self._as(x, self._graph.dtype), 1 - step.setting)
        return self._op("Where", self._op("Less", self._uniform(step), step.setting), 0, kept)

    def _cast(self, step: Step, x: Edge) -> Edge:
        return self._as(x, self._held(step))

    def _floor(self, step: Step, x: Edge) -> Edge:
        return self._op("Floor", x) if self._dtype(x).kind == "f" else x

    def _where(self, step: Step, condition: Edge, a: Edge, b: Edge) -> Edge:
        return self._op("Where", self._as(condition, TRUTH), *self._alike(step, a, b))

    def _reshape(self, step: Step, x: Edge) -> Edge:
        shape = step.shape
        if isinstance(shape, Formula) and (is_free := shape.coefficients[1:].any(0)).sum() == 1:
            shape = np.where(is_free, -1, shape.coefficients[0])
        return self._op("Reshape", x, self._numbers(shape), rank=_rank(step))

    def _transpose(self, step: Step, x: Edge) -> Edge:
        return self._op("Transpose", x, perm=step.setting)

    def _broadcast(self, step: Step, x: Edge) -> Edge:
        return self._op("Expand", x, self._numbers(step.shape), rank=_rank(step))

    def _slice(self, step: Step, x: Edge) -> Edge:
        starts, stops, strides = (self._part(step.numbers, place) for place in range(3))
        return self._op("Slice", x, starts, stops, self._numbers(np.arange(x.rank)), strides)

    def _embed(self, step: Step, x: Edge) -> Edge:
        graph, window = self._graph, step.numbers
        strides = (window.coefficients[0] if isinstance(window, Formula) else window)[:, 2]
        for axis in np.flatnonzero(strides > 1).tolist():
            x = self._spaced(x, axis, int(strides[axis]) - 1)
        before = self._part(window, 0)
        after = self._op("Sub", self._numbers(step.shape), before)
        after = self._op("Sub", after, graph.add("Shape", x, rank=1))
        return self._op("Pad", x, self._op("Concat", before, after, axis=0))

    def _spaced(self, x: Edge, axis: int, gap: int) -> Edge:
        """With so many zeros between neighbours."""
        graph, rank = self._graph, x.rank
        order = [*(other for other in range(rank) if other != axis), axis]
        x = self._op("Unsqueeze", self._op("Transpose", x, perm=order), graph.integers([rank]))
        x = self._op("Pad", x, graph.integers([0] * (2 * rank + 1) + [gap]))
        x = self._op("Reshape", x, graph.integers([0] * (rank - 1) + [-1]))
        x = self._op("Slice", x, *(graph.integers([number]) for number in (0, -gap, -1)))
        return self._op("Transpose", x, perm=np.argsort(order).tolist())

    def _concatenate(self, step: Step, *parts: Edge) -> Edge:
        return self._op("Concat", *self._alike(step, *parts), axis=step.setting)

    def _dense(self, step: Step, *args: Edge) -> Edge:
        x, weights, *bias = self._alike(step, *args)
        if x.rank == 2 and self._dtype(x).kind == "f":
            return self._op("Gemm", x, weights, *bias)
        product = self._batched(step, x, weights)
        return self._op("Add", product, *bias) if bias else product

    def _batched(self, step: Step, a: Edge, b: Edge) -> Edge:
        a, b = self._alike(step, a, b)
        if self._dtype(a) != np.float64:
            return self._op("MatMul", a, b)
        # ONNX Runtime would fold a number that multiplies a MatMul into it, as a float32.
        return self._op("Einsum", a, b, equation=f"...ij,{'...' * (b.rank > 2)}jk->...ik")

    def _row_sum(self, step: Step, x: Edge) -> Edge:
        return self._op("ReduceSum", *self._alike(step, x), self._graph.integers([-1]))

    def _column_sum(self, step: Step, x: Edge) -> Edge:
        return self._op("ReduceSum", *self._alike(step, x), self._graph.integers([0]))

    def _row_max(self, step: Step, x: Edge) -> Edge:
        return self._op("ReduceMax", *self._alike(step, x), axes=[-1])

    def _take(self, step: Step, table: Edge, rows: Edge) -> Edge:
        return self._op("Gather", table, self._graph.reshape(self._as(rows, WHOLE), -1))

    def _scatter(self, step: Step, values: Edge, rows: Edge) -> Edge:
        values, shape = (
            self._as(values, self._graph.dtype),
            self._graph.add("Shape", values, rank=1),
        )
        places = self._op("Expand", self._as(rows, WHOLE), shape)
        return self._op("ScatterElements", self._zeros(step), places, values, reduction="add")

    def _checked(self, step: Step, index: Edge, faults: Edge) -> Edge:
        """ONNX has no assertion, but Gather fails on any index past its table."""
        zero = self._op("Gather", self._as([0], WHOLE), self._as(faults, WHOLE), rank=0)
        return self._op("Add", self._as(index, WHOLE), zero)

    def _block(self, step: Step, x: Edge, mask: Edge | None = None) -> Edge:
        graph = self._graph
        graph.mask = mask and self._as(mask, graph.dtype)
        y = chain(graph, [step.setting], self._as(x, graph.dtype))
        self._masks[y], graph.mask = graph.mask, None
        return y

    def _attend(self, step: Step, queries: Edge, pairs: Edge, mask: Edge | None = None) -> Edge:
        graph = self._graph
        parts = [queries, *graph.several("Split", [pairs], [3, 3], axis=2)]
        return attended(graph, step.setting, parts, mask and self._as(mask, graph.dtype))

    def _block_mask(self, step: Step, y: Edge) -> Edge | None:
        return self._masks[y]


def _rank(step: Step) -> int:
    return len(shape_at(step, 2))
