"""A whole network as an ONNX model."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from xpnn.checks import whole_number
from xpnn.data.fields import Packed
from xpnn.io.onnx import traced
from xpnn.io.onnx.graph import ML_DOMAIN, OPSET, Edge, Graph, Port
from xpnn.io.onnx.layers import chain
from xpnn.io.onnx.listing import require_exportable
from xpnn.layers.attention import MultiHeadAttention
from xpnn.layers.base import BaseLayer, walk
from xpnn.layers.convolution import Conv1D
from xpnn.layers.dense import FCLayer
from xpnn.layers.embedding import PositionEmbedding
from xpnn.layers.images import GlobalAvgPool, ImageLayer
from xpnn.layers.normalisation import BatchNorm, LayerNorm
from xpnn.layers.recurrent import Recurrent
from xpnn.layers.rescale import Rescale
from xpnn.layers.reshape import Flatten
from xpnn.runtime.model import Model

MOST_BYTES = 2_000_000_000  # a protocol buffer ends at 2 GiB

OpenShape: TypeAlias = tuple[int | None, ...]
"""Of one sample. None is a size that is free."""

_AXIS_NAMES = {1: ["length"], 2: ["length", "width"], 3: ["channels", "height", "width"]}


def _implied_shape(layers: Sequence[BaseLayer]) -> OpenShape:
    """What the first layer that cares about it takes."""
    layers = list(walk(layers))
    has_images = any(isinstance(layer, ImageLayer) for layer in layers)
    leading = (None,) if any(layer.takes_sequences for layer in layers) else ()
    for layer in layers:
        if layer.takes_tokens:
            return (None,)
        if isinstance(layer, ImageLayer | BatchNorm) and has_images:
            channels = layer.size if isinstance(layer, BatchNorm) else None
            return (getattr(layer, "in_channels", channels), None, None)
        if isinstance(layer, Flatten | GlobalAvgPool) or (has_images and layer._parameters):
            break
        if isinstance(layer, FCLayer | Recurrent):
            return (*leading, layer.in_size)
        if isinstance(layer, BatchNorm | LayerNorm | Rescale):
            return (*leading, layer.size)
        if isinstance(layer, Conv1D):
            return (None, layer.in_channels)
        if isinstance(layer, MultiHeadAttention | PositionEmbedding):
            return (None, layer.width)
    raise ValueError("the layers do not say what shape a sample has; pass input_shape=")


def _default_shape(model: Model) -> OpenShape:
    """That of the data which the network has seen, with any length, height and width left free."""
    seen = next(reversed(model.outlines), None)
    if seen is None:
        return _implied_shape(model.layers)
    if model.input_shape(seen) != seen or any(isinstance(la, Flatten) for la in walk(model.layers)):
        return seen
    if model.takes_tokens:
        return (None,) * len(seen)
    if len(seen) == 3 and model.first_dense is None:
        ignores_width = isinstance(model.layers[0], ImageLayer | BatchNorm | GlobalAvgPool)
        return (seen[0], None, None) if ignores_width else seen
    return (None, seen[1]) if len(seen) == 2 else seen


def _has_traced_layer(model: Model) -> bool:
    """A traced loss has built-in layers traced too, but they export better as themselves."""
    return any(layer.is_traced for layer in walk(model.layers))


def _traced_shape(model: Model) -> OpenShape:
    if model.outlines:
        return next(reversed(model.outlines))
    if (dense := model.first_dense) is not None and not dense.is_traced:
        return (dense.in_size,)
    raise ValueError(
        "the layers do not say what shape a sample has; pass input_shape=, or call predict first"
    )


def _require_exportable(model: Model) -> None:
    for layer in walk(model.layers):
        if not layer.is_traced:
            require_exportable(layer)
    size = sum(math.prod(p.shape) for p in model.parameters) * model.dtype.itemsize
    if size > MOST_BYTES:
        raise ValueError(f"the weights have {size:,} bytes; ONNX's limit is {MOST_BYTES:,}")


def _inputs(model: Model, shape: OpenShape, batch: int | str) -> list[Port]:
    if isinstance(shape, Packed):
        return _fields(model, shape, batch)
    names = _AXIS_NAMES.get(len(shape), [f"axis_{axis + 1}" for axis in range(len(shape))])
    sizes = (size or name for size, name in zip(shape, names, strict=True))
    dtype = np.dtype(np.int64) if model.takes_tokens else model.dtype
    return [Port("input", dtype, [batch, *sizes])]


def _fields(model: Model, shape: Packed, batch: int | str) -> list[Port]:
    """A tuple's parts are numbered."""
    prefix = "" if shape.container is dict else "output_"
    return [
        Port(f"{prefix}{field.name}", traced.dtype_of(field.kind, model), [batch, *field.shape])
        for field in shape.fields
    ]


def outputs_of(
    graph: Graph, model: Model, shape: Any, inputs: list[Port], batch: int | str
) -> list[tuple[Port, Edge]]:
    x = graph.network_input = inputs[0].edge
    if None in shape:
        y = chain(graph, model.layers, x)
    else:
        inner, output = model.input_shape(shape), model.output_shape(shape)  # checks the shape
        if _has_traced_layer(model):
            results = traced.write(graph, model, shape, inputs)
            if isinstance(output, Packed):
                return list(zip(_fields(model, output, batch), results, strict=True))
            graph.mask = results[1] if len(results) > 1 else None
            y = chain(graph, model.layers[model.traced :], results[0])
        else:
            y = chain(graph, model.layers, x if inner == shape else graph.reshape(x, 0, *inner))
        y = y if y.rank == 1 + len(output) else graph.reshape(y, 0, *output)
    return [(Port("output", model.dtype, [batch, *[None] * (y.rank - 1)]), y)]


def _declare(port: Port) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(port.dtype)
    return onnx.helper.make_tensor_value_info(port.name, kind, port.sizes)


def to_onnx(
    model: Model, input_shape: Sequence[int | None] | None, with_state: bool = False
) -> bytes:
    _require_exportable(model)
    if input_shape is None:
        shape = _traced_shape(model) if _has_traced_layer(model) else _default_shape(model)
    else:
        shape = tuple(None if n is None else whole_number("input_shape", n) for n in input_shape)
    rows = traced.fixed_rows(model, shape) if _has_traced_layer(model) else None
    inputs = _inputs(model, shape, batch := rows or "batch")
    graph = Graph(model.dtype, [port.name for port in inputs])
    graph.carries_state = with_state
    results = outputs_of(graph, model, shape, inputs, batch)
    for port, edge in zip(graph.states, graph.next_states, strict=True):
        sizes = [None if size == "past" else size for size in port.sizes]
        results.append((Port(f"next_{port.name}", port.dtype, sizes), edge))
    try:
        return serialised(graph, inputs + graph.states, results)
    except onnx.shape_inference.InferenceError as error:
        raise ValueError(f"the network cannot take samples of shape {shape}: {error}") from None


def serialised(graph: Graph, inputs: list[Port], results: list[tuple[Port, Edge]]) -> bytes:
    outputs = list[Port]()
    for port, edge in results:
        while any(port.name == other.name for other in inputs + outputs):
            port = port._replace(name=f"output_{port.name}")
        graph.nodes.append(onnx.helper.make_node("Identity", [edge.name], [port.name]))
        outputs.append(port)

    takes, gives = (list(map(_declare, ports)) for ports in (inputs, outputs))
    versions = {"": graph.opset} | ({ML_DOMAIN: 4} if graph.opset > OPSET else {})
    opsets = [onnx.helper.make_opsetid(*pair) for pair in versions.items()]
    proto = onnx.helper.make_model(
        onnx.helper.make_graph(graph.nodes, "xpnn", takes, gives, graph.constants),
        producer_name="xpnn",
        ir_version=onnx.helper.find_min_ir_version_for(opsets),
        opset_imports=opsets,
    )
    proto = onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    return proto.SerializeToString()
