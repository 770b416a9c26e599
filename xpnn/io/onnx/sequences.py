"""Recurrent layers, and what padded sequences need of the others, as ONNX nodes."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from xpnn.backend.arrays import to_host
from xpnn.backend.carried import NEEDS_ALL_STEPS
from xpnn.io.onnx.graph import Edge, Graph
from xpnn.layers.convolution import Conv1D, reach_back, require_own_padding, steps_lost
from xpnn.layers.recurrent import LSTM, Recurrent
from xpnn.layers.reshape import Flatten

_END = 2**62


def _total(graph: Graph, x: Edge) -> Edge:
    """Over the steps."""
    return graph.add("ReduceSum", x, graph.integers([1]), rank=x.rank - 1, keepdims=0)


def _zeroed(graph: Graph, x: Edge, mask: Edge) -> Edge:
    return graph.add("Where", graph.add("Greater", mask, graph.constant(0)), x, graph.constant(0))


def embedded(graph: Graph, tokens: Edge, padding: int, y: Edge) -> Edge:
    counts = graph.add("Not", graph.add("Equal", tokens, graph.integers(padding)))
    mask = graph.add("Cast", counts, to=helper.np_dtype_to_tensor_dtype(graph.dtype))
    mask = graph.add("Unsqueeze", mask, graph.integers([-1]), rank=y.rank)
    graph.mask = mask if y.rank == 3 else None
    return _zeroed(graph, y, mask)


def positions(graph: Graph, mask: Edge) -> Edge:
    """How many steps count before each one, as (n, length)."""
    whole = graph.add("Cast", graph.reshape(mask, 0, 0), to=TensorProto.INT64)
    return graph.add("CumSum", whole, graph.integers(1), exclusive=1)


def places_in_table(graph: Graph, x: Edge) -> Edge:
    """Of each step, among those that count in this call and in earlier ones."""
    mask = graph.mask
    places = graph.steps(x) if mask is None else positions(graph, mask)
    if not graph.carries_state:
        return places
    length = (
        graph.add("CastLike", graph.size(x, 1), x, rank=0) if mask is None else _total(graph, mask)
    )
    graph.renew(done := graph.state(1), graph.add("Add", done, length))
    return graph.add("Add", places, graph.add("Cast", done, to=TensorProto.INT64))


def history(graph: Graph, new: Edge, width: int) -> Edge:
    """The steps of earlier calls, then these."""
    past = graph.state("past", width)
    return graph.renew(past, graph.add("Concat", past, new, axis=1))


def require_no_state(graph: Graph, layer: object) -> None:
    if graph.carries_state:
        raise ValueError(f"cannot export {layer!r} with a state: {NEEDS_ALL_STEPS}")


def after_last_call(graph: Graph, layer: Conv1D, x: Edge) -> Edge:
    """A causal convolution's input, with the last steps of earlier calls in place of its zeros."""
    if not (reach := reach_back(layer._window(1))):
        return x
    last, mask = graph.state(reach, layer.in_channels), graph.mask
    both = graph.add("Concat", last, x if mask is None else _moved_left(graph, x, mask), axis=1)
    if mask is None:
        graph.renew(last, _steps(graph, both, -reach, 0))
        return both
    counts = graph.add("Cast", graph.reshape(_total(graph, mask), 0, 1, 1), to=TensorProto.INT64)
    places = graph.add("Add", counts, graph.integers(np.indices((reach, layer.in_channels))[0]))
    graph.renew(last, graph.add("GatherElements", both, places, axis=1))
    return both


def _places(graph: Graph, mask: Edge, x: Edge) -> Edge:
    places = graph.reshape(positions(graph, mask), 0, 0, 1)
    return graph.add("Expand", places, graph.add("Shape", x, rank=1))


def _moved_left(graph: Graph, x: Edge, mask: Edge) -> Edge:
    """The steps that count, first in their rows and followed by zeros."""
    x = _zeroed(graph, x, mask)
    zeros, places = graph.add("Sub", x, x), _places(graph, mask, x)
    return graph.add("ScatterElements", zeros, places, x, axis=1, reduction="add")


def moved_back(graph: Graph, y: Edge, mask: Edge | None) -> Edge:
    if mask is None:
        return y
    return _zeroed(graph, graph.add("GatherElements", y, _places(graph, mask, y), axis=1), mask)


def mean_over_steps(graph: Graph, x: Edge) -> Edge:
    mask, graph.mask = graph.mask, None
    assert mask is not None
    count = graph.add("Max", _total(graph, mask), graph.constant(1))
    return graph.add("Div", _total(graph, _zeroed(graph, x, mask)), count)


def flattened(graph: Graph, layer: Flatten, x: Edge) -> Edge:
    mask, graph.mask = graph.mask, None
    return graph.add("Flatten", x if mask is None else _zeroed(graph, x, mask), rank=2)


def _steps(graph: Graph, x: Edge, start: int, stop: int, stride: int = 1) -> Edge:
    return graph.add("Slice", x, *(graph.integers([n]) for n in (start, stop or _END, 1, stride)))


def before_window(graph: Graph, layer: Conv1D, x: Edge) -> Edge:
    """The convolution's input. The graph is left with the mask of its output."""
    if (mask := graph.mask) is None:
        return x
    require_own_padding(layer)
    lost = steps_lost(layer._window(1))
    if layer.stride == 1:
        x = _zeroed(graph, x, mask)
    else:
        x, mask = _moved_left(graph, x, mask), _moved_left(graph, mask, mask)
    if lost > 0:
        mask = graph.add("Mul", _steps(graph, mask, 0, -lost), _steps(graph, mask, lost, 0))
    elif lost < 0:
        wide = graph.add("Pad", mask, graph.integers([0, -lost, 0] * 2))
        shifts = (_steps(graph, wide, start, start + lost) for start in range(1 - lost))
        mask = graph.add("Max", *shifts)
    graph.mask = _steps(graph, mask, 0, 0, layer.stride)
    return x


def _weights(graph: Graph, layer: Recurrent) -> list[Edge]:
    """ONNX has its gates in another order, and two biases for each."""
    order = [0, 3, 1, 2] if isinstance(layer, LSTM) else [1, 0, 2]

    def reordered(array: Any) -> np.ndarray:
        gates = np.split(to_host(array).T, len(order))
        return np.concatenate([gates[gate] for gate in order])

    directions = []
    for own in layer._directions():
        arrays = {name: reordered(parameter.value) for name, parameter in own.items()}
        biases = np.r_[arrays["bias"], arrays.get("hidden_bias", 0 * arrays["bias"])]
        directions.append((arrays["input_weights"], arrays["hidden_weights"], biases))
    return [graph.constant(np.stack(arrays)) for arrays in zip(*directions, strict=True)]


def recurrent(graph: Graph, layer: Recurrent, x: Edge) -> Edge:
    """ONNX takes only each sequence's length, so padding is moved to the end and back."""
    mask, inputs, size = graph.mask, _weights(graph, layer), layer.hidden_size
    options: dict[str, Any] = {"hidden_size": size}
    options |= {} if isinstance(layer, LSTM) else {"linear_before_reset": 1}
    options |= {"direction": "bidirectional"} if layer.bidirectional else {}
    lengths = Edge("", 0)
    if mask is not None:
        x, counts = _moved_left(graph, x, mask), _total(graph, mask)
        lengths = graph.add("Cast", graph.reshape(counts, -1), to=TensorProto.INT32)
    if layer.bidirectional:
        require_no_state(graph, layer)
    states = [graph.state(size) for _ in range(layer._state_count * graph.carries_state)]
    inputs += lengths, *(graph.reshape(state, 1, -1, size) for state in states)
    kind, ranks = "LSTM" if isinstance(layer, LSTM) else "GRU", [4, *[3] * layer._state_count]
    every, *lasts = graph.several(kind, [graph.transpose(x, 1, 0, 2), *inputs], ranks, **options)
    lasts = [graph.reshape(graph.transpose(one, 1, 0, 2), 0, -1) for one in lasts]
    for place, state in enumerate(states):
        if mask is not None:  # ONNX Runtime gives zeros for a sequence with no steps
            has_steps = graph.add("Greater", counts, graph.constant(0))
            lasts[place] = graph.add("Where", has_steps, lasts[place], state)
        graph.renew(state, lasts[place])
    if layer.last_only:
        graph.mask = None
        return lasts[0]
    y = graph.reshape(graph.transpose(every, 2, 0, 1, 3), 0, 0, -1)
    return moved_back(graph, y, mask)
