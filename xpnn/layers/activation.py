"""The layer that applies an activation."""

from collections.abc import Callable
from typing import Any

from xpnn.activations import FUNCTIONS, ArrayFunction
from xpnn.backend.arrays import Array, beside
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.checks import named
from xpnn.layers.adapter import shaped
from xpnn.layers.base import Backward, FusedLayer
from xpnn_kernels.formulas import arithmetic
from xpnn_kernels.formulas.activations import ACTIVATIONS


def _label(function: Callable[..., object]) -> str:
    return getattr(function, "__name__", repr(function))


def _own_derivative(function: Any) -> ArrayFunction | None:
    """Of a built-in activation."""
    known, derivative = FUNCTIONS.get(getattr(function, "__name__", ""), (None, None))
    return derivative if function is known else None


class ActivationLayer(FusedLayer):
    """y = activation(x). Give a name, one of xpnn's functions, or your own.

    Yours is traced, unless you also give its derivative; then both run in Python.
    """

    activation: Any
    activation_deriv: Any = None
    _has_new_derivative = False

    def __init__(
        self, activation: str | ArrayFunction, activation_deriv: ArrayFunction | None = None
    ) -> None:
        self.activation = activation
        if activation_deriv is not None:
            self.activation_deriv = activation_deriv
        self._has_new_derivative = False

    def _checked_setting(self, name: str, value: Any) -> Any:
        """A new function never goes on with the old one's derivative. Either may be set first."""
        own = vars(self)
        if name == "activation_deriv":
            own["_has_new_derivative"] = self.activation_deriv is not None
            return _own_derivative(own.get("activation")) if value is None else value
        if name != "activation":
            return super()._checked_setting(name, value)
        function = value if callable(value) else named("activation", value, FUNCTIONS)[0]
        if not self._has_new_derivative and function is not own.get("activation"):
            own["activation_deriv"] = _own_derivative(function)
        own["_has_new_derivative"] = False
        return function

    @property
    def name(self) -> str | None:
        """The built-in activation's name, or None for a user's own pair."""
        derivative = _own_derivative(self.activation)
        is_built_in = derivative is not None and self.activation_deriv is derivative
        return self.activation.__name__ if is_built_in else None

    def fixed_settings(self) -> tuple[object, ...]:
        return (self.name or _label(self.activation),)

    @property
    def is_traced(self) -> bool:
        return super().is_traced or (self.activation_deriv is None and not self.has_own_backward)

    @property
    def runs_in_python(self) -> bool:
        return self.has_own_backward or (self.name is None and self.activation_deriv is not None)

    def trace(self, x: Value) -> Value:
        if self.name is None and self.activation_deriv is not None:
            return super().trace(x)
        return self.activation(x.astype(float))

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        self._has_new_derivative = False
        if self.name is None:
            return self._apply_in_python(ops, x)
        activation = ACTIVATIONS[self.name]
        if ops.training and not activation.backward_reads_output:
            y, slope = ops.map_alike(activation.with_slope, x)
            return y, lambda error: ops.map_alike(arithmetic.multiply, error, slope)
        y = ops.map_alike(activation.forward, x)
        at = y if activation.backward_reads_output else x
        return y, lambda error: ops.map_alike(activation.backward, error, at)

    def _apply_in_python(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        def forward(batch: Array) -> Array:
            return shaped(self.activation(batch), x.shape, _label(self.activation))

        def backward(error: Array, batch: Array) -> Array:
            if self.activation_deriv is None:
                raise ValueError(f"{self!r} has no derivative to call outside traced code")
            self._has_new_derivative = False
            slope = self.activation_deriv(batch)
            if not isinstance(slope, int | float):  # a line's slope is one number
                slope = beside(shaped(slope, x.shape, _label(self.activation_deriv)), error)
            return error * slope

        y = ops.call(forward, x, shapes=[x.shape])
        return y, lambda error: ops.call(backward, error, x, shapes=[x.shape])
