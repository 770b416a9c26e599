"""The layer that applies an activation."""

from collections.abc import Callable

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
        if not callable(activation):
            activation, _ = named("activation", activation, FUNCTIONS)
        self.activation, self.activation_deriv = activation, activation_deriv
        if self.name is not None:
            self.activation_deriv = FUNCTIONS[self.name][1]
        elif not callable(activation_deriv):
            raise TypeError(
                f"the activation {_label(activation)} needs its derivative: "
                "ActivationLayer(function, derivative)"
            )

    @property
    def name(self) -> str | None:
        """The built-in activation's name, or None for a user's own pair."""
        name = getattr(self.activation, "__name__", "")
        function, derivative = FUNCTIONS.get(name, (None, None))
        is_built_in = self.activation is function and self.activation_deriv in (None, derivative)
        return name if is_built_in else None

    def fixed_settings(self) -> tuple[object, ...]:
        return (self.name or _label(self.activation),)

    @property
    def runs_in_python(self) -> bool:
        return self.name is None or self.keeps_batch

    def acts_as(self, name: str) -> bool:
        return super().acts_as(name) if self.runs_in_python else self.name == name

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        if self.name is None:
            return self._apply_in_python(ops, x)
        activation = ACTIVATIONS[self.name]
        y = ops.map_alike(activation.forward, x)
        at = y if activation.backward_reads_output else x
        return y, lambda error: ops.map_alike(activation.backward, error, at)

    def _apply_in_python(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        def forward(batch: Array) -> Array:
            return shaped(self.activation(batch), x.shape, _label(self.activation))

        def backward(error: Array, batch: Array) -> Array:
            assert self.activation_deriv is not None
            slope = self.activation_deriv(batch)
            if not isinstance(slope, int | float):  # a line's slope is one number
                slope = shaped(slope, x.shape, _label(self.activation_deriv))
            return error * slope

        y = ops.call(forward, x, shapes=[x.shape])
        return y, lambda error: ops.call(backward, error, x, shapes=[x.shape])
