"""A whole network as an ONNX model."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from xpnn.checks import whole_number
from xpnn.layers.attention import MultiHeadAttention
from xpnn.layers.base import BaseLayer, walk
from xpnn.layers.dense import FCLayer
from xpnn.layers.embedding import PositionEmbedding
from xpnn.layers.images import Conv2D, GlobalAvgPool, _Pool2D
from xpnn.layers.normalisation import BatchNorm, LayerNorm
from xpnn.layers.recurrent import LSTM
from xpnn.layers.rescale import Rescale
from xpnn.layers.reshape import Flatten
from xpnn.training.model import Model

try:
    import onnx
except ModuleNotFoundError:
    raise ModuleNotFoundError("export_onnx needs: pip install 'xpnn[onnx]'", name="onnx") from None

from xpnn.io.onnx.graph import Edge, Graph
from xpnn.io.onnx.layers import can_export, chain

OPSET, IR_VERSION = 17, 8
MOST_BYTES = 2_000_000_000  # a protocol buffer ends at 2 GiB

OpenShape: TypeAlias = tuple[int | None, ...]
"""Of one sample. None is a size that is free."""

_AXIS_NAMES = {1: ["length"], 2: ["length", "width"], 3: ["channels", "height", "width"]}


def _implied_shape(layers: Sequence[BaseLayer]) -> OpenShape:
    """What the first layer that cares about it takes."""
    layers = list(walk(layers))
    has_images = any(isinstance(layer, Conv2D | _Pool2D) for layer in layers)
    leading = (None,) if any(layer.takes_sequences for layer in layers) else ()
    for layer in layers:
        if layer.takes_tokens:
            return (None,)
        if isinstance(layer, Conv2D | _Pool2D | BatchNorm) and has_images:
            channels = layer.size if isinstance(layer, BatchNorm) else None
            return (getattr(layer, "in_channels", channels), None, None)
        if isinstance(layer, Flatten | GlobalAvgPool) or (has_images and layer._parameters):
            break
        if isinstance(layer, FCLayer | LSTM):
            return (*leading, layer.in_size)
        if isinstance(layer, BatchNorm | LayerNorm | Rescale):
            return (*leading, layer.size)
        if isinstance(layer, MultiHeadAttention | PositionEmbedding):
            return (None, layer.width)
    raise ValueError("the layers do not say what shape a sample has; pass input_shape=")


def _default_shape(model: Model) -> OpenShape:
    """That of the data which the network has seen, with any length, height and width left free."""
    seen = next(reversed(model._surveys), None)
    if seen is None:
        return _implied_shape(model.layers)
    if model.input_shape(seen) != seen or any(isinstance(la, Flatten) for la in walk(model.layers)):
        return seen
    if model.restricts_input:
        return (None,) * len(seen)
    if len(seen) == 3 and model.first_dense is None:
        ignores_width = isinstance(model.layers[0], Conv2D | _Pool2D | BatchNorm | GlobalAvgPool)
        return (seen[0], None, None) if ignores_width else seen
    return (None, seen[1]) if len(seen) == 2 else seen


def _require_exportable(model: Model) -> None:
    for layer in walk(model.layers):
        if not can_export(layer):
            raise TypeError(
                f"cannot export {layer!r}: it is your own code, which ONNX has no form for. "
                "Only built-in layers and activations can be exported; net.save keeps any layer"
            )
    size = sum(math.prod(p.shape) for p in model.parameters) * model.dtype.itemsize
    if size > MOST_BYTES:
        raise ValueError(f"the weights have {size:,} bytes; ONNX's limit is {MOST_BYTES:,}")


def _build(model: Model, shape: Any) -> tuple[Graph, Edge]:
    graph, x = Graph(model.dtype), Edge("input", 1 + len(shape))
    if None in shape:
        return graph, chain(graph, model.layers, x)
    inner, output = model.input_shape(shape), model.output_shape(shape)  # which checks the shape
    y = chain(graph, model.layers, x if inner == shape else graph.reshape(x, 0, *inner))
    return graph, y if y.rank == 1 + len(output) else graph.reshape(y, 0, *output)


def _declare(name: str, dtype: np.dtype, shape: Sequence[Any] | None) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return onnx.helper.make_tensor_value_info(name, kind, shape)


def to_onnx(model: Model, input_shape: Sequence[int | None] | None) -> bytes:
    _require_exportable(model)
    if input_shape is None:
        shape = _default_shape(model)
    else:
        shape = tuple(None if n is None else whole_number("input_shape", n) for n in input_shape)
    graph, y = _build(model, shape)
    last = onnx.helper.make_node("Identity", [y.name], ["output"])

    names = _AXIS_NAMES.get(len(shape), [f"axis_{axis + 1}" for axis in range(len(shape))])
    sizes = ["batch", *(size or name for size, name in zip(shape, names, strict=True))]
    takes = _declare("input", np.dtype(np.int64) if model.restricts_input else model.dtype, sizes)
    gives = _declare("output", model.dtype, ["batch", *[None] * (y.rank - 1)])
    proto = onnx.helper.make_model(
        onnx.helper.make_graph([*graph.nodes, last], "xpnn", [takes], [gives], graph.constants),
        producer_name="xpnn",
        ir_version=IR_VERSION,
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    try:
        proto = onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        raise ValueError(f"the network cannot take samples of shape {shape}: {error}") from None
    return proto.SerializeToString()
