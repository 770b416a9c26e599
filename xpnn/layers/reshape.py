"""Layers that only change a sample's shape."""

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.layers.base import Backward, FusedLayer


class Flatten(FusedLayer):
    """Turn each sample into one row, in the order of its axes: channels, height, width."""

    def trace(self, x: Value) -> Value:
        return x.reshape(len(x), -1).copy()

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        return ops.contiguous(x).reshape(x.shape[0], -1), lambda error: error.reshape(*x.shape)
