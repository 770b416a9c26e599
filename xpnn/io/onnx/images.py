"""Convolutions and the layers of images as ONNX nodes. Heights, widths and lengths stay free."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn.backend.views import Window
from xpnn.io.onnx import sequences
from xpnn.io.onnx.graph import Edge, Graph
from xpnn.layers.augmentation import RandomCrop, RandomFlip
from xpnn.layers.convolution import Conv1D, Convolution
from xpnn.layers.images import Conv2D, GlobalAvgPool, _Pool2D
from xpnn.layers.upsampling import Upsample2D
from xpnn.layers.windows import pair


def _sides(graph: Graph, x: Edge) -> Edge:
    """The sizes of its axes after the channels."""
    return graph.add("Shape", x, rank=1, start=2)


def _pad(graph: Graph, x: Edge, before: Edge, after: Edge, fill: float = 0) -> Edge:
    none = graph.integers([0, 0])
    pads = graph.add("Concat", none, before, none, after, axis=0)
    return graph.add("Pad", x, pads, graph.constant(fill))


def _windowed(
    graph: Graph, x: Edge, window: Window, is_same: bool, fill: float = 0
) -> tuple[Edge, dict[str, Any]]:
    """The input and the options of a node that slides the window over it."""
    axes = slice(4 - x.rank, 2)  # a sequence has only the axis across
    options = {"kernel_shape": window.size[axes], "strides": window.stride[axes]}
    if not is_same or max(window.stride) == 1:
        after = [sum(both) for both in zip(window.padding, window.surplus, strict=True)]
        return x, options | {"pads": list(window.padding)[axes] + after[axes]}
    # The padding depends on the size. ONNX Runtime refuses auto_pad together with a dilation.
    one, two = graph.integers(1), graph.integers(2)
    last = graph.add("Sub", _sides(graph, x), one)
    unreached = graph.add("Mod", last, graph.integers(window.stride[axes]))
    lacking = graph.add("Sub", graph.integers(np.subtract(window.span[axes], 1)), unreached)
    total = graph.add("Max", lacking, graph.integers(0))
    before = graph.add("Div", total, two)
    return _pad(graph, x, before, graph.add("Sub", total, before), fill), options


def _convolved(graph: Graph, layer: Convolution, x: Edge, window: Window, is_same: bool) -> Edge:
    x, options = _windowed(graph, x, window, is_same)
    options |= {"dilations": window.dilation[4 - x.rank :], "group": layer.groups}
    weights, bias = graph.read(layer._parameters["weights"], layer._parameters["bias"])
    return graph.add("Conv", x, weights, bias, **options)


def _convolution(graph: Graph, layer: Conv2D, x: Edge) -> Edge:
    return _convolved(graph, layer, x, layer._window(1, 1), layer.padding == "same")


def _sequence_convolution(graph: Graph, layer: Conv1D, x: Edge) -> Edge:
    x, window = sequences.before_window(graph, layer, x), layer._window(1)
    if graph.carries_state:
        x = sequences.after_last_call(graph, layer, x)
        window = window._replace(padding=(0, 0), surplus=(0, 0))
    y = _convolved(graph, layer, graph.transpose(x, 0, 2, 1), window, layer.padding == "same")
    y, was_moved = graph.transpose(y, 0, 2, 1), graph.carries_state and window.span[1] > 1
    return sequences.moved_back(graph, y, graph.mask if was_moved else None)


def _pool(graph: Graph, layer: _Pool2D, x: Edge) -> Edge:
    fill = -np.inf if layer._takes_max else 0
    x, options = _windowed(graph, x, layer._window(1, 1), layer.padding == "same", fill)
    if layer._takes_max:
        return graph.add("MaxPool", x, **options)
    return graph.add("AveragePool", x, count_include_pad=1, **options)


def _global_pool(graph: Graph, layer: GlobalAvgPool, x: Edge) -> Edge:
    if x.rank == 3:
        sequences.require_no_state(graph, layer)
    if graph.mask is not None:
        return sequences.mean_over_steps(graph, x)
    return graph.add("ReduceMean", x, rank=2, axes=[1] if x.rank == 3 else [2, 3], keepdims=0)


def _upsample(graph: Graph, layer: Upsample2D, x: Edge) -> Edge:
    no_region, scales = Edge("", 0), graph.constant([1, 1, *pair("size", layer.size)], np.float32)
    mode = "nearest" if layer.mode == "nearest" else "linear"
    return graph.add("Resize", x, no_region, scales, mode=mode)


def _middle(graph: Graph, layer: RandomCrop, x: Edge) -> Edge:
    size, padding = pair("size", layer.size), graph.integers(pair("padding", layer.padding, 0))
    x = _pad(graph, x, padding, padding)
    spare = graph.add("Sub", _sides(graph, x), graph.integers(size))
    start = graph.add("Div", spare, graph.integers(2))
    stop = graph.add("Add", start, graph.integers(size))
    return graph.add("Slice", x, start, stop, graph.integers([2, 3]))


EXPORTERS: dict[Any, Callable[[Graph, Any, Edge], Edge]] = {
    Conv2D.apply: _convolution,
    Conv1D.apply: _sequence_convolution,
    _Pool2D.apply: _pool,
    GlobalAvgPool.apply: _global_pool,
    Upsample2D.apply: _upsample,
    RandomCrop.apply: _middle,
    RandomFlip.apply: lambda graph, layer, x: x,
}
