"""The fully connected layer."""

import math

from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.checks import whole_number
from xpnn.layers.base import Backward, FusedLayer
from xpnn.parameter import Parameter


class FCLayer(FusedLayer):
    """y = x @ weights + bias, on the last axis.

    `weights` is (in_size, out_size) and He-initialised; `bias` is (out_size,) and starts at zero.
    """

    def __init__(self, in_size: int, out_size: int) -> None:
        self.in_size = whole_number("in_size", in_size)
        self.out_size = whole_number("out_size", out_size)
        self._parameters.update(
            weights=Parameter((self.in_size, self.out_size), spread=math.sqrt(2 / self.in_size)),
            bias=Parameter((self.out_size,)),
        )

    def fixed_settings(self) -> tuple[object, ...]:
        return self.in_size, self.out_size

    def trace(self, x: Value) -> Value:
        return x @ self.weights + self.bias

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        if x.shape[-1] != (expected := self._parameters["weights"].shape[0]):
            hint = "; put Flatten() before it" if x.ndim == 4 else ""
            raise ValueError(f"expected {expected} inputs a sample, but got {x.shape[-1]}{hint}")
        return affine(ops, x, self._parameters["weights"], self._parameters["bias"])


def affine(ops: Ops, x: Value, weights: Parameter, bias: Parameter) -> tuple[Value, Backward]:
    rows = ops.rows(x)
    y = ops.matmul(rows, ops.read(weights), ops.read(bias))

    def backward(error: Value) -> Value:
        error = ops.rows(error)
        ops.add_gradient(weights, ops.matmul(rows.T, error))
        ops.add_gradient(bias, ops.sum_rows(error))
        return ops.matmul(error, ops.read(weights).T).reshape(*x.shape)

    return y.reshape(*x.shape[:-1], -1), backward
