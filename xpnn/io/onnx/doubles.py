"""The operators that ONNX Runtime has for float32 alone, written in others for float64.

Each takes the inputs and the attributes that the exporters give that operator.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.polynomial import chebyshev
from scipy.special import erfcx, expit

from xpnn.io.onnx.graph import Edge, Graph
from xpnn.io.onnx.terms import DOUBLE, WHOLE, Term

_TO_THE_END = np.iinfo(np.int64).max


def _erf(graph: Graph, edge: Edge) -> list[Edge]:
    """exp(z²) erfc(z) is smooth enough in (2z - 3) / (z + 3) for a short Chebyshev series."""

    def flat(u: Any) -> Any:
        return erfcx(3 * (u + 1) / (2 - u))

    x: Any = Term(graph, edge, DOUBLE)
    z = np.minimum(np.abs(x), 6)  # erf(6) rounds to 1
    series = chebyshev.chebval((z * 2 - 3) / (z + 3), chebyshev.chebinterpolate(flat, 18))
    return [(np.sign(x) * (1 - np.exp(-z * z) * series)).edge]


def _taps(
    graph: Graph,
    x: Edge,
    kernel_shape: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int] = (),
    dilations: Any = 1,
) -> list[Edge]:
    """What each place in the window sees as the window slides."""
    count = len(kernel_shape)
    if any(pads):
        x = graph.add("Pad", x, graph.integers([0, 0, *pads[:count], 0, 0, *pads[count:]]))
    last, taps = np.multiply(np.subtract(kernel_shape, 1), dilations), []
    for place in np.ndindex(*kernel_shape):
        start = np.multiply(place, dilations)
        stop = np.where(start < last, start - last, _TO_THE_END)
        ranges = map(graph.integers, (start, stop, range(2, 2 + count), strides))
        taps.append(graph.add("Slice", x, *ranges))
    return taps


def _convolution(
    graph: Graph, x: Edge, weights: Edge, bias: Edge, group: int, **window: Any
) -> list[Edge]:
    taps = _taps(graph, x, **window)
    patches = graph.add("Concat", *(graph.reshape(tap, 0, 0, -1) for tap in taps), axis=2)
    patches = graph.reshape(graph.reshape(patches, 0, 0, len(taps), -1), 0, group, -1, 0)
    filters = len(values := graph.values_of(weights))
    product = graph.add(
        "MatMul", graph.constant(values.reshape(group, filters // group, -1)), patches
    )
    y = graph.add("Add", graph.reshape(product, 0, filters, -1), graph.reshape(bias, -1, 1))
    sides = graph.add("Shape", taps[0], rank=1, start=2)
    shape = graph.add("Concat", graph.integers([0, 0]), sides, axis=0)
    return [graph.add("Reshape", y, shape, rank=x.rank)]


def _average_pool(graph: Graph, x: Edge, count_include_pad: int, **window: Any) -> list[Edge]:
    taps = _taps(graph, x, **window)
    return [graph.add("Div", graph.add("Sum", *taps), graph.constant(len(taps)))]


def _resize(graph: Graph, edge: Edge, region: Edge, scales: Edge, mode: str) -> list[Edge]:
    """By whole factors."""
    x: Any = Term(graph, edge, DOUBLE)
    for axis, factor in enumerate(graph.values_of(scales).astype(int).tolist()[2:], 2):
        size: Any = Term(graph, graph.size(edge, axis), WHOLE)
        steps: Any = Term(graph, graph.range((size * factor).edge), WHOLE)
        if mode == "nearest":
            x = x.node("Gather", steps / factor, axis=axis)
            continue
        places = np.maximum((steps.astype(DOUBLE) + 0.5) / factor - 0.5, 0)
        below = np.floor(places).astype(WHOLE)
        low, high = (
            x.node("Gather", at, axis=axis) for at in (below, np.minimum(below + 1, size - 1))
        )
        share = graph.reshape((places - np.floor(places)).edge, -1, *[1] * (edge.rank - 1 - axis))
        x = low + (high - low) * Term(graph, share, DOUBLE)
    return [x.edge]


def _gates(matrix: Any, count: int, size: int) -> list[Any]:
    return list(map(matrix.columns, np.arange(count * size).reshape(count, size)))


def _lstm_cell(drive: Any, echo: Any, size: int, hidden: Any, cell: Any) -> list[Any]:
    entry, output, forget, news = _gates(drive + echo, 4, size)
    cell = expit(forget) * cell + expit(entry) * news.node("Tanh")
    return [expit(output) * cell.node("Tanh"), cell]


def _gru_cell(drive: Any, echo: Any, size: int, hidden: Any) -> list[Any]:
    drives, echoes = _gates(drive, 3, size), _gates(echo, 3, size)
    keep, reset = expit(drives[0] + echoes[0]), expit(drives[1] + echoes[1])
    return [keep * hidden + (1 - keep) * (drives[2] + reset * echoes[2]).node("Tanh")]


def _recurrent(
    cell: Callable[..., list[Any]],
    states: int,
    graph: Graph,
    x: Edge,
    *others: Edge,
    hidden_size: int,
    direction: str = "forward",
    linear_before_reset: int = 1,
) -> list[Edge]:
    """After the weights may come the sequences' lengths, past which a state stands still.

    After those may come the first states, for one direction.
    """
    steps = Term(graph, graph.reshape(graph.range(graph.size(x, 0)), -1, 1, 1), WHOLE)
    ends = steps + 1
    if others[3].name:
        ends = Term(graph, graph.reshape(others[3], -1, 1), np.int32).astype(WHOLE)
    counts = cast(Any, steps < ends).astype(DOUBLE).edge
    rows = graph.add("Shape", x, rank=1, start=1, end=2)
    shape = graph.add("Concat", rows, graph.integers([hidden_size]), axis=0)
    zeros = [graph.add("Expand", graph.constant(0), shape, rank=2)] * states
    first = [graph.reshape(state, -1, hidden_size) for state in others[4:]] or zeros

    def one_way(is_backward: int, inward: Any, onward: Any, biases: Any) -> list[Edge]:
        def step(*edges: Edge) -> list[Edge]:
            *old, drive, share = (cast(Any, Term(graph, edge, DOUBLE)) for edge in edges)
            new = cell(drive, old[0] @ onward.T + hidden_bias, hidden_size, *old)
            kept = [share * now + (1 - share) * then for now, then in zip(new, old, strict=True)]
            return [term.edge for term in (*kept, share * new[0])]

        bias, hidden_bias = np.split(biases, 2)
        driven = (cast(Any, Term(graph, x, DOUBLE)) @ inward.T + bias).edge
        *lasts, every = graph.scan(step, first, [driven, counts], is_backward)
        lasts = [graph.reshape(last, 1, -1, hidden_size) for last in lasts]
        return [graph.reshape(every, 0, 1, -1, hidden_size), *lasts]

    arrays = zip(*map(graph.values_of, others[:3]), strict=True)
    every, *lasts = zip(*(one_way(way, *each) for way, each in enumerate(arrays)), strict=True)
    joined = (graph.add("Concat", *last, axis=0) for last in lasts)
    return [graph.add("Concat", *every, axis=1), *joined]


SPELLED_OUT: dict[str, Callable[..., list[Edge]]] = {
    "Erf": _erf,
    "Conv": _convolution,
    "AveragePool": _average_pool,
    "LSTM": partial(_recurrent, _lstm_cell, 2),
    "GRU": partial(_recurrent, _gru_cell, 1),
    "Resize": _resize,
}
