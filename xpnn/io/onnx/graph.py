"""An ONNX graph under construction."""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from xpnn.backend.arrays import to_host
from xpnn.parameter import Parameter

OPSET, TEXT_OPSET = 17, 20
"""The second is the first that can split text. Only categories and dates need it."""

ML_DOMAIN = "ai.onnx.ml"


class Edge(NamedTuple):
    """A tensor in the graph. Only its rank is followed, so that any other size may be free."""

    name: str
    rank: int


class Port(NamedTuple):
    """An input or an output of the model."""

    name: str
    dtype: np.dtype
    sizes: list[int | str | None]
    """One that is free has a name, or is None."""

    @property
    def edge(self) -> Edge:
        return Edge(self.name, len(self.sizes))


class Graph:
    def __init__(self, dtype: np.dtype, inputs: Iterable[str] = (), opset: int = OPSET) -> None:
        """No edge of its own will have the name of one of the `inputs`."""
        self.dtype, self.opset, self._taken = dtype, opset, set(inputs)
        self.network_input = Edge("input", 2)
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.mask: Edge | None = None
        """Of the sequences that the next layer takes, as `Ops.mask`."""
        self.carries_state = False
        self.states: list[Port] = []
        self.next_states: list[Edge] = []
        self._stored: dict[object, Edge] = {}
        self._numbers = count()

    def _edge(self, name: str, rank: int) -> Edge:
        while name in self._taken:
            name += "_"
        return Edge(name, rank)

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> Edge:
        """Equal ones are stored once."""
        array = np.asarray(to_host(values), dtype or self.dtype, order="C")
        content = tuple(array.flat) if array.dtype == object else sha256(array.data).digest()
        key = array.dtype, array.shape, content
        if key not in self._stored:
            self._stored[key] = edge = self._edge(f"constant_{len(self.constants)}", array.ndim)
            self.constants.append(numpy_helper.from_array(array, edge.name))
        return self._stored[key]

    def state(self, *sizes: int | str) -> Edge:
        """An input with a row a sequence, whose value for the next call `renew` then gives."""
        if (place := len(self.next_states)) == len(self.states):
            name = self._edge(f"state_{place}", 0).name
            self.states.append(Port(name, self.dtype, ["batch", *sizes]))
        self.next_states.append(self.states[place].edge)
        return self.next_states[-1]

    def renew(self, state: Edge, value: Edge) -> Edge:
        self.next_states[self.next_states.index(state)] = value
        return value

    def values_of(self, constant: Edge) -> np.ndarray:
        return numpy_helper.to_array(next(c for c in self.constants if c.name == constant.name))

    def integers(self, values: Any) -> Edge:
        return self.constant(values, np.int64)

    def read(self, *parameters: Parameter) -> list[Edge]:
        return [self.constant(parameter.value) for parameter in parameters]

    def several(
        self, kind: str, inputs: list[Edge], ranks: list[int], **options: Any
    ) -> list[Edge]:
        """An option `label` is added to the node's name, which a runtime shows if it fails."""
        from xpnn.io.onnx.doubles import SPELLED_OUT

        if self.dtype == np.float64 and kind in SPELLED_OUT:
            return SPELLED_OUT[kind](self, *inputs, **options)
        if self.opset > OPSET and kind.startswith("Reduce") and "axes" in options:
            inputs = [*inputs, self.integers(options.pop("axes"))]
        name = f"{kind}_{next(self._numbers)}"
        outputs = [self._edge(f"{name}_{index}", rank) for index, rank in enumerate(ranks)]
        names = [edge.name for edge in inputs], [edge.name for edge in outputs]
        name += f": {options.pop('label')}" if "label" in options else ""
        self.nodes.append(helper.make_node(kind, *names, name, **options))
        return outputs

    def add(self, kind: str, *inputs: Edge, rank: int | None = None, **options: Any) -> Edge:
        """A node with one output, by default of the highest rank among its inputs."""
        rank = max(edge.rank for edge in inputs) if rank is None else rank
        return self.several(kind, list(inputs), [rank], **options)[0]

    def reshape(self, x: Edge, *shape: int) -> Edge:
        """A size of 0 is kept as it is."""
        return self.add("Reshape", x, self.integers(shape), rank=len(shape))

    def transpose(self, x: Edge, *order: int) -> Edge:
        return self.add("Transpose", x, perm=order)

    def size(self, x: Edge, axis: int) -> Edge:
        return self.add("Gather", self.add("Shape", x), self.integers(axis), rank=0)

    def range(self, length: Edge) -> Edge:
        return self.add("Range", self.integers(0), length, self.integers(1), rank=1)

    def steps(self, sequences: Edge) -> Edge:
        """0, 1, ... up to their length."""
        return self.range(self.size(sequences, 1))

    def _subgraph(
        self, name: str, write: Callable[..., list[Edge]], inputs: Sequence[Edge] = ()
    ) -> tuple[GraphProto, list[int]]:
        """With the ranks of its outputs."""
        outer, self.nodes = self.nodes, []
        results = [self.add("Identity", edge) for edge in write(*inputs)]
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        takes = [helper.make_tensor_value_info(e.name, kind, [None] * e.rank) for e in inputs]
        gives = [helper.make_empty_tensor_value_info(edge.name) for edge in results]
        inner, self.nodes = helper.make_graph(self.nodes, name, takes, gives), outer
        return inner, [edge.rank for edge in results]

    def either(
        self, condition: Edge, then: Callable[[], list[Edge]], otherwise: Callable[[], list[Edge]]
    ) -> list[Edge]:
        """Each function adds the nodes of one branch, and gives its outputs."""
        first, ranks = self._subgraph("then_branch", then)
        second, _ = self._subgraph("else_branch", otherwise)
        return self.several("If", [condition], ranks, then_branch=first, else_branch=second)

    def scan(
        self, step: Callable[..., list[Edge]], states: list[Edge], xs: list[Edge], is_backward: int
    ) -> list[Edge]:
        """Along the first axis. `step` goes from states and items to states and one output."""
        ranks = [*(state.rank for state in states), *(x.rank - 1 for x in xs)]
        inputs = [self._edge(f"carried_{next(self._numbers)}", rank) for rank in ranks]
        body, ranks = self._subgraph("step", step, inputs)
        ranks[-1] += 1
        options: dict[str, Any] = {
            "num_scan_inputs": len(xs),
            "scan_input_directions": [is_backward] * len(xs),
            "scan_output_directions": [is_backward],
        }
        return self.several("Scan", [*states, *xs], ranks, body=body, **options)
