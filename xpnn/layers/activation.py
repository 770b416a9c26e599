"""The layer that applies an activation."""

from collections.abc import Callable

import numpy as np

from xpnn.activations import FUNCTIONS, ArrayFunction
from xpnn.backend.arrays import Array
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.checks import named
from xpnn.layers.base import Backward, FusedLayer, shaped
from xpnn_kernels.formulas.activations import ACTIVATIONS


def _label(function: Callable[..., object]) -> str:
    return getattr(function, "__name__", repr(function))


class ActivationLayer(FusedLayer):
    """y = activation(x). Give a name, one of xpnn's functions, or your own with its derivative."""

    def __init__(
        self, activation: str | ArrayFunction, activation_deriv: ArrayFunction | None = None
    ) -> None:
        function, derivative = (
            (activation, None)
            if callable(activation)
            else named("activation", activation, FUNCTIONS)
        )
        self.name: str | None = None
        """The built-in activation's name, or None for a user's own."""
        for name, (own_function, own_derivative) in FUNCTIONS.items():
            if function is own_function and activation_deriv in (None, own_derivative):
                self.name = name
                return
        derivative = activation_deriv
        if not callable(derivative):
            raise TypeError(
                f"the activation {_label(function)} needs its derivative: "
                "ActivationLayer(function, derivative)"
            )
        self._function, self._derivative = function, derivative

    def fixed_settings(self) -> tuple[object, ...]:
        return (self.name or _label(self._function),)

    @property
    def runs_in_python(self) -> bool:
        return self.name is None or self.keeps_batch

    def acts_as(self, name: str | None) -> bool:
        """Whether it is that built-in activation, or a user's function that gives its values."""
        if self.keeps_batch or name is None or self.name is not None:
            return self.name == name and not self.keeps_batch
        probe = np.linspace(-6, 6, 12).reshape(3, 4) ** 3 / 20
        try:
            return np.allclose(self._function(probe.copy()), FUNCTIONS[name][0](probe), 1e-5, 1e-7)
        except (TypeError, ValueError):  # it needs another shape or device, so it is neither
            return False

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        if self.name is None:
            return self._apply_in_python(ops, x)
        activation = ACTIVATIONS[self.name]
        y = ops.map_alike(activation.forward, x)
        at = y if activation.backward_reads_output else x
        return y, lambda error: ops.map_alike(activation.backward, error, at)

    def _apply_in_python(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        def forward(batch: Array) -> Array:
            return shaped(self._function(batch), x.shape, _label(self._function))

        def backward(error: Array, batch: Array) -> Array:
            slope = self._derivative(batch)
            if not isinstance(slope, int | float):  # a line's slope is one number
                slope = shaped(slope, x.shape, _label(self._derivative))
            return error * slope

        y = ops.call(forward, x, shapes=[x.shape])
        return y, lambda error: ops.call(backward, error, x, shapes=[x.shape])
