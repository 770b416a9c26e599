"""From a network's last layers to the logits that a cross-entropy is computed from.

A built-in softmax or sigmoid at the end is left to the loss, which applies it more exactly. A
user's layer always runs. If it gives probabilities, the loss takes their logarithms.
"""

from __future__ import annotations  # or they would import numpy.random

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from xpnn.activations import FUNCTIONS
from xpnn.backend.arrays import Array, Shape, get_array_module
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.base import Backward, BaseLayer
from xpnn.layers.reshape import Flatten
from xpnn.losses import Loss
from xpnn.runtime import probing
from xpnn_kernels.formulas import arithmetic


class _Output(Enum):
    LOGITS = auto()
    PROBABILITIES = auto()
    FUSED = auto()
    """Probabilities, from a layer whose `backward` expects the gradient of their logits."""


def _activation(layer: BaseLayer) -> str | None:
    """Its name, if the layer is a built-in one."""
    return layer.name if isinstance(layer, ActivationLayer) and not layer.is_users else None


class Ending:
    def __init__(self, layers: Sequence[BaseLayer], loss: Loss | None, traced: int) -> None:
        """The first `traced` layers are in a trace, which finds its own logits."""
        self._layers, self._loss = layers, loss
        self._name = (loss and loss.absorbs) or ""
        self.absorbed = 0
        """How many final layers the loss does the work of: its own activation, and any Flatten."""
        self._depth = 0
        """How far from the end the user's last layer is, if only plain steps follow it."""
        self._misplaced: BaseLayer | None = None
        self._known: dict[tuple[bool, Shape], _Output] = {}
        for count, layer in enumerate(reversed(layers) if self._name else (), 1):
            is_in_trace = count > len(layers) - traced
            if is_in_trace and (layer.is_traced or layer.runs_in_python):
                break
            if layer.runs_in_python:
                self._depth = count
            elif _activation(layer) == self._name:
                is_last = all(isinstance(la, Flatten) for la in layers[len(layers) - count + 1 :])
                self.absorbed = count if is_last and not is_in_trace else 0
                self._misplaced = None if is_last else layer
            elif not (layer.named_parameters() or layer.sublayers):
                continue
            break

    def check(self, shapes: list[Shape]) -> None:
        """Refuse an end whose probabilities the loss would take for logits."""
        assert self._loss is not None
        last, name = self._layers[-1], self._name
        if name and _activation(last) in {"sigmoid", "softmax"} - {name}:
            raise ValueError(
                f"the network ends in a {_activation(last)}, but {self._loss.name} takes logits or "
                f"a final {name}; remove that layer, or change the loss"
            )
        if self._misplaced is not None:
            raise ValueError(
                f"{last!r} follows the network's {name}, so {self._loss.name} would apply a second "
                f"{name}; put {self._misplaced!r} last, or remove it"
            )
        if name == "softmax" and shapes[-1 - self.absorbed] != shapes[-1]:
            raise ValueError("Flatten joins several softmaxes into one row; remove it")

    def reconsider(self) -> None:
        """A user's layer may have been edited since it was seen to give logits."""
        if self._known:
            self._known = {k: v for k, v in self._known.items() if v is not _Output.LOGITS}

    def gives_probabilities(self, outputs: Array, shapes: list[Shape]) -> bool:
        """Of these predictions. `shapes` are those of the input and of each layer's output."""
        if not self._depth:
            return bool(self.absorbed)
        return self._kind(outputs, shapes, training=False) is not _Output.LOGITS

    def _kind(self, outputs: Array, shapes: list[Shape], training: bool) -> _Output:
        layer, key = self._layers[-self._depth], (training, shapes[0])
        declared = layer.gives_probabilities
        if declared is False or not probing.could_be_probabilities(outputs, self._name):
            if declared and get_array_module(outputs).isfinite(outputs).all():
                raise ValueError(
                    f"{layer!r} has gives_probabilities set, but its output is not what a "
                    f"{self._name} could give"
                )
            self._known.pop(key, None)
            return _Output.LOGITS
        if key not in self._known:
            xp = get_array_module(outputs)
            probe = probing.Probe(self._name, training, xp, outputs.dtype)
            source = probe.source_of_probabilities(self._layers, shapes, self._depth)
            if source is None:
                self._known[key] = _Output.LOGITS
            else:
                is_fused = training and probe.hands_errors_on(*source)
                self._known[key] = _Output.FUSED if is_fused else _Output.PROBABILITIES
        return self._known[key]

    def record(
        self, ops: Ops, values: list[Value], backwards: list[Backward], shapes: list[Shape]
    ) -> tuple[Value, list[Backward]]:
        """What the loss takes, and the way back from it, given each layer's."""
        if not self._depth:
            return values[-1 - self.absorbed], backwards[: len(backwards) - self.absorbed]
        output, source = values[-1], values[-1 - self._depth]
        training = ops.training
        is_alike = source.size == output.size
        logarithm = _Logarithm(self._name)

        def to_logits(outputs: Array, inputs: Array = None) -> Array:
            return logarithm.forward(outputs, inputs, self._kind(outputs, shapes, training))

        def backward(error: Value) -> Value:
            error, around = ops.call(logarithm.backward, error, shapes=[output.shape] * 2)
            for back in reversed(backwards[-self._depth :]):
                error = back(error)
            if not is_alike:
                return error
            return ops.map_alike(arithmetic.add, around.reshape(*source.shape), error)

        logits = ops.call(to_logits, output, *[source] * is_alike, shapes=[output.shape])
        return logits, [*backwards[: -self._depth], backward]


class _Logarithm:
    """Undoes a softmax or a sigmoid, for one batch at a time."""

    def __init__(self, name: str) -> None:
        self._name = name

    def forward(self, outputs: Array, inputs: Array | None, kind: _Output) -> Array:
        """`inputs` are those of the user's layer."""
        self._kind = kind
        if kind is _Output.LOGITS:
            return outputs
        xp, limits = get_array_module(outputs), np.finfo(outputs.dtype)
        least = limits.tiny / limits.eps  # so that dividing by it does not overflow
        self._slope = xp.maximum(outputs, least)
        logits, self._is_rounded = xp.log(self._slope), outputs < least
        if self._name == "sigmoid":
            rest = xp.maximum(1 - outputs, limits.epsneg / 2)
            logits, self._slope = logits - xp.log(rest), self._slope * rest
            self._is_rounded |= rest < 16 * limits.eps
        else:
            self._is_rounded = self._is_rounded.any(axis=-1, keepdims=True)
        # A probability that has rounded to 0 or 1 no longer tells its logit, nor passes a gradient.
        # Where the layer has just been seen to be the plain function, its input does both.
        if inputs is not None and self._is_rounded.any():
            inputs = inputs.reshape(outputs.shape)
            if xp.allclose(outputs, FUNCTIONS[self._name][0](inputs), rtol=1e-4, atol=least):
                return inputs
        self._is_rounded = False
        return logits

    def backward(self, error: Array) -> tuple[Array, Array]:
        """The gradient of the outputs, and the part that goes around the layer, to its inputs."""
        if self._kind is not _Output.PROBABILITIES:
            return error, 0
        around = error * self._is_rounded
        return (error - around) / self._slope, around
