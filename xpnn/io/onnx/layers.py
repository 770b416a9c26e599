"""Each built-in layer as ONNX nodes, in the form that it has when predicting."""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from onnx import TensorProto

from xpnn.backend.arrays import to_host
from xpnn.io.onnx import images, sequences
from xpnn.io.onnx.graph import Edge, Graph
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.attention import MultiHeadAttention
from xpnn.layers.base import BaseLayer
from xpnn.layers.dense import FCLayer
from xpnn.layers.dropout import Dropout
from xpnn.layers.embedding import Embedding, PositionEmbedding
from xpnn.layers.normalisation import BatchNorm, LayerNorm
from xpnn.layers.recurrent import Recurrent
from xpnn.layers.rescale import HoldOutputs, Rescale
from xpnn.layers.reshape import Flatten
from xpnn.layers.residual import Residual
from xpnn_kernels.formulas.activations import LEAK

_ONE_NODE = {
    "relu": "Relu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "elu": "Elu",
    "softplus": "Softplus",
    "softmax": "Softmax",
}


def _read(graph: Graph, layer: BaseLayer, *names: str) -> list[Edge]:
    return graph.read(*(layer._parameters[name] for name in names))


def _affine(graph: Graph, x: Edge, weights: Edge, bias: Edge) -> Edge:
    if x.rank == 2:
        return graph.add("Gemm", x, weights, bias)
    return graph.add("Add", graph.add("MatMul", x, weights), bias)


def _dense(graph: Graph, layer: FCLayer, x: Edge) -> Edge:
    return _affine(graph, x, *_read(graph, layer, "weights", "bias"))


def _activation(graph: Graph, layer: ActivationLayer, x: Edge) -> Edge:
    if layer.name == "leaky_relu":  # LeakyRelu would round the slope to float32
        return graph.add("Max", x, graph.add("Mul", x, graph.constant(LEAK)))
    if layer.name == "swish":
        return graph.add("Mul", x, graph.add("Sigmoid", x))
    if layer.name == "gelu":
        erf = graph.add("Erf", graph.add("Div", x, graph.constant(math.sqrt(2))))
        twice = graph.add("Mul", x, graph.add("Add", erf, graph.constant(1)))
        return graph.add("Mul", twice, graph.constant(0.5))
    if layer.name in ("elu", "softplus") and graph.dtype == np.float64:
        return _spelled_out(graph, layer.name, x)
    return graph.add(_ONE_NODE[str(layer.name)], x)


def _spelled_out(graph: Graph, name: str, x: Edge) -> Edge:
    """ONNX Runtime has Elu and Softplus for float32 alone."""
    one, above = graph.constant(1), graph.add("Relu", x)
    if name == "elu":
        below = graph.add("Exp", graph.add("Min", x, graph.constant(0)))
        return graph.add("Add", above, graph.add("Sub", below, one))
    small = graph.add("Exp", graph.add("Neg", graph.add("Abs", x)))
    return graph.add("Add", above, graph.add("Log", graph.add("Add", small, one)))


def _batch_norm(graph: Graph, layer: BatchNorm, x: Edge) -> Edge:
    # ONNX holds an epsilon as float32, so the variance takes what that rounds off.
    variance = graph.constant(layer.running_var + (layer.eps - float(np.float32(layer.eps))))
    statistics = [*_read(graph, layer, "weights", "bias", "running_mean"), variance]
    if x.rank in (2, 4):
        return graph.add("BatchNormalization", x, *statistics, epsilon=layer.eps)
    swap = (0, x.rank - 1, *range(2, x.rank - 1), 1)  # ONNX wants the features second
    y = graph.add("BatchNormalization", graph.transpose(x, *swap), *statistics, epsilon=layer.eps)
    return graph.transpose(y, *swap)


def _layer_norm(graph: Graph, layer: LayerNorm, x: Edge) -> Edge:
    gain, bias = _read(graph, layer, "weights", "bias")
    if graph.dtype == np.float32:  # in which LayerNormalization is defined to work
        return graph.add("LayerNormalization", x, gain, bias, epsilon=layer.eps)
    centred = graph.add("Sub", x, graph.add("ReduceMean", x, axes=[-1]))
    variance = graph.add("ReduceMean", graph.add("Mul", centred, centred), axes=[-1])
    spread = graph.add("Sqrt", graph.add("Add", variance, graph.constant(layer.eps)))
    return graph.add("Add", graph.add("Mul", graph.add("Div", centred, spread), gain), bias)


def _clip(graph: Graph, x: Edge, low: Any, high: Any) -> Edge:
    """ONNX's Clip takes only one pair of bounds for all the columns."""
    return graph.add("Min", graph.add("Max", x, graph.constant(low)), graph.constant(high))


def _hold_outputs(graph: Graph, layer: HoldOutputs, x: Edge) -> Edge:
    given = graph.add("Flatten", graph.network_input)
    excess = graph.add("Abs", graph.add("Sub", given, _clip(graph, given, *to_host(layer.limits))))
    is_far = graph.add("Greater", graph.add("ReduceMax", excess, axes=[1]), graph.constant(0))
    return graph.add("Where", is_far, _clip(graph, x, *to_host(layer.bounds)), x)


def _rescale(graph: Graph, layer: Rescale, x: Edge) -> Edge:
    centre, knots, slopes = map(to_host, (layer.centre, layer.knots, layer.slopes))
    ramps = []
    for (low, high), slope in zip(pairwise(knots), slopes, strict=True):
        start = graph.constant(np.clip(centre, low, high))
        distance = graph.add("Sub", _clip(graph, x, low, high), start)
        ramps.append(graph.add("Mul", distance, graph.constant(slope)))
    return graph.add("Sum", *ramps)


def _embedding(graph: Graph, layer: Embedding, x: Edge) -> Edge:
    tokens = graph.add("Cast", x, to=TensorProto.INT64)
    # Gather refuses a token that is too high, but would count a negative one from the end.
    is_negative = graph.add("Less", tokens, graph.integers(0))
    tokens = graph.add("Where", is_negative, graph.integers(layer.count), tokens)
    y = graph.add("Gather", *_read(graph, layer, "weights"), tokens, rank=x.rank + 1)
    return y if layer.padding is None else sequences.embedded(graph, tokens, layer.padding, y)


def _positions(graph: Graph, layer: PositionEmbedding, x: Edge) -> Edge:
    places = sequences.places_in_table(graph, x)
    return graph.add("Add", x, graph.add("Gather", *_read(graph, layer, "weights"), places))


def _attention(graph: Graph, layer: MultiHeadAttention, x: Edge) -> Edge:
    qkv = _affine(graph, x, *_read(graph, layer, "qkv_weights", "qkv_bias"))
    parts, mask = graph.several("Split", [qkv], [3, 3, 3], axis=2), graph.mask
    if not layer.causal:
        sequences.require_no_state(graph, layer)
    if graph.carries_state:
        parts[1:] = (sequences.history(graph, part, layer.width) for part in parts[1:])
        mask = mask and sequences.history(graph, mask, 1)
    mixed = attended(graph, layer, parts, mask)
    return _affine(graph, mixed, *_read(graph, layer, "out_weights", "out_bias"))


def attended(graph: Graph, layer: MultiHeadAttention, parts: list[Edge], mask: Edge | None) -> Edge:
    """From the queries, keys and values, and the mask of the last two."""
    size, x = layer.width // layer.heads, parts[0]
    queries, keys, values = (graph.reshape(part, 0, 0, layer.heads, size) for part in parts)
    queries, keys = graph.transpose(queries, 0, 2, 1, 3), graph.transpose(keys, 0, 2, 3, 1)
    # A row, since ONNX Runtime would fold a single number into the product as a float32.
    scale = graph.constant(np.full(size, 1 / math.sqrt(size)))
    scores = graph.add("MatMul", graph.add("Mul", queries, scale), keys)
    if mask is not None:
        counts = graph.add("Greater", graph.reshape(mask, 0, 1, 1, -1), graph.constant(0))
        scores = graph.add("Where", counts, scores, graph.constant(-1e30))
    if layer.causal:
        earlier = graph.add("Sub", graph.size(parts[1], 1), graph.size(x, 1))
        own = graph.reshape(graph.add("Add", graph.steps(x), earlier), -1, 1)
        is_later = graph.add("Greater", graph.steps(parts[1]), own)
        scores = graph.add("Where", is_later, graph.constant(-np.inf), scores)
    mixed = graph.add("MatMul", graph.add("Softmax", scores), graph.transpose(values, 0, 2, 1, 3))
    return graph.reshape(graph.transpose(mixed, 0, 2, 1, 3), 0, 0, layer.width)


def _residual(graph: Graph, layer: Residual, x: Edge) -> Edge:
    mask, skipped = graph.mask, chain(graph, layer.shortcut, x)
    skip_mask, graph.mask = graph.mask, mask
    main = chain(graph, layer.layers, x)
    graph.mask = graph.mask or skip_mask
    return graph.add("Add", skipped, main)


# By `apply`, so that a subclass is exported only if it computes what its base does.
_EXPORTERS: dict[Any, Callable[[Graph, Any, Edge], Edge]] = {
    FCLayer.apply: _dense,
    ActivationLayer.apply: _activation,
    Dropout.apply: lambda graph, layer, x: x,
    Flatten.apply: sequences.flattened,
    Residual.apply: _residual,
    BatchNorm.apply: _batch_norm,
    LayerNorm.apply: _layer_norm,
    Rescale.apply: _rescale,
    HoldOutputs.apply: _hold_outputs,
    **images.EXPORTERS,
    Embedding.apply: _embedding,
    PositionEmbedding.apply: _positions,
    MultiHeadAttention.apply: _attention,
    Recurrent.apply: sequences.recurrent,
}


def can_export(layer: BaseLayer) -> bool:
    return not layer.runs_in_python and getattr(type(layer), "apply", None) in _EXPORTERS


def chain(graph: Graph, layers: Iterable[Any], x: Edge) -> Edge:
    for layer in layers:
        x = _EXPORTERS[type(layer).apply](graph, layer, x)
    return x
