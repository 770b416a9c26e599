"""Layers that only change a sample's shape."""

from xpnn.backend.operations import Value
from xpnn.backend.ops import Ops
from xpnn.layers.base import Backward, FusedLayer


class Flatten(FusedLayer):
    """Turn each sample into one row."""

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        return x.reshape(x.shape[0], -1), lambda error: error.reshape(*x.shape)
