"""An ONNX graph under construction."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import NodeProto, TensorProto, helper, numpy_helper

from xpnn.backend.arrays import to_host
from xpnn.parameter import Parameter


class Edge(NamedTuple):
    """A tensor in the graph. Only its rank is followed, so that any other size may be free."""

    name: str
    rank: int


class Graph:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._parameters: dict[Parameter, Edge] = {}

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> Edge:
        array = np.asarray(to_host(values), dtype or self.dtype)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return Edge(self.constants[-1].name, array.ndim)

    def integers(self, values: Any) -> Edge:
        return self.constant(values, np.int64)

    def read(self, *parameters: Parameter) -> list[Edge]:
        """A shared one is stored once."""
        for parameter in parameters:
            if parameter not in self._parameters:
                self._parameters[parameter] = self.constant(parameter.value)
        return [self._parameters[parameter] for parameter in parameters]

    def several(
        self, kind: str, inputs: list[Edge], ranks: list[int], **options: Any
    ) -> list[Edge]:
        name = f"{kind}_{len(self.nodes)}"
        outputs = [Edge(f"{name}_{index}", rank) for index, rank in enumerate(ranks)]
        names = [edge.name for edge in inputs], [edge.name for edge in outputs]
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

    def steps(self, sequences: Edge) -> Edge:
        """0, 1, ... up to their length."""
        length = self.add("Gather", self.add("Shape", sequences), self.integers(1), rank=0)
        return self.add("Range", self.integers(0), length, self.integers(1), rank=1)
