"""Layers that only change a sample's shape."""

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.layers.base import Backward, FusedLayer
from xpnn.layers.masking import zeroed


class Flatten(FusedLayer):
    """Turn each sample into one row, in the order of its axes: channels, height, width.

    Padded steps become zeros.
    """

    mixes_steps = True

    def trace(self, x: Value) -> Value:
        from xpnn.tracing import masks

        return x.reshape(len(x), -1).copy() if masks.of(x) is None else super().trace(x)

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        mask, y = ops.mask, ops.contiguous(x).reshape(x.shape[0], -1)
        if mask is None or y.shape == mask.shape[:2]:  # one number a step keeps its mask
            return y, lambda error: error.reshape(*x.shape)
        ops.mask, steps = None, (*x.shape[:2], -1)
        y = zeroed(ops, y.reshape(*steps), mask).reshape(*y.shape)
        return y, lambda error: zeroed(ops, error.reshape(*steps), mask).reshape(*x.shape)
