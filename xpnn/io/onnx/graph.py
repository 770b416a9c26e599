"""An ONNX graph under construction."""

from collections.abc import Callable
from hashlib import sha256
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from xpnn.backend.arrays import to_host
from xpnn.parameter import Parameter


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
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.mask: Edge | None = None
        """Of the sequences that the next layer takes, as `Ops.mask`."""
        self._stored: dict[object, Edge] = {}
        self._numbers = count()

    def constant(self, values: Any, dtype: DTypeLike | None = None) -> Edge:
        """Equal ones are stored once."""
        array = np.asarray(to_host(values), dtype or self.dtype, order="C")
        key = array.dtype, array.shape, sha256(array.data).digest()
        if key not in self._stored:
            self._stored[key] = edge = Edge(f"constant_{len(self.constants)}", array.ndim)
            self.constants.append(numpy_helper.from_array(array, edge.name))
        return self._stored[key]

    def integers(self, values: Any) -> Edge:
        return self.constant(values, np.int64)

    def read(self, *parameters: Parameter) -> list[Edge]:
        return [self.constant(parameter.value) for parameter in parameters]

    def several(
        self, kind: str, inputs: list[Edge], ranks: list[int], **options: Any
    ) -> list[Edge]:
        name = f"{kind}_{next(self._numbers)}"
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

    def size(self, x: Edge, axis: int) -> Edge:
        return self.add("Gather", self.add("Shape", x), self.integers(axis), rank=0)

    def range(self, length: Edge) -> Edge:
        return self.add("Range", self.integers(0), length, self.integers(1), rank=1)

    def steps(self, sequences: Edge) -> Edge:
        """0, 1, ... up to their length."""
        return self.range(self.size(sequences, 1))

    def either(
        self, condition: Edge, then: Callable[[], list[Edge]], otherwise: Callable[[], list[Edge]]
    ) -> list[Edge]:
        """Each function adds the nodes of one branch, and gives its outputs."""
        outer, branches = self.nodes, dict[str, GraphProto]()
        for name, write in (("then_branch", then), ("else_branch", otherwise)):
            self.nodes = []
            results = [self.add("Identity", edge) for edge in write()]
            outputs = [helper.make_empty_tensor_value_info(edge.name) for edge in results]
            branches[name] = helper.make_graph(self.nodes, name, [], outputs)
        self.nodes = outer
        return self.several("If", [condition], [edge.rank for edge in results], **branches)
