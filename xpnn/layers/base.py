"""What every layer has, and the two kinds: written in array code, or written against `Ops`."""

from __future__ import annotations  # or they would import numpy.random

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from xpnn import revision
from xpnn.activations import FUNCTIONS
from xpnn.backend.arrays import (
    Array,
    Shape,
    as_float_array,
    as_real_array,
    beside,
    get_array_module,
    squeezed,
    with_arrays_on,
)
from xpnn.backend.ops import Immediate, Ops
from xpnn.backend.views import Value
from xpnn.checks import not_negative
from xpnn.parameter import Parameter

Backward: TypeAlias = Callable[[Value], Value]
"""From the gradient of a layer's output to that of its input."""


def shaped(result: Any, shape: Shape, origin: str) -> Array:
    """What a user's code returned, in the shape that it must have. It is never broadcast."""
    if result is None:
        raise TypeError(f"{origin} returned None, not an array of shape {shape}")
    array = as_real_array(result, f"the result of {origin}")
    if squeezed(array.shape) != squeezed(shape):
        raise ValueError(f"{origin} returned shape {array.shape}, where {shape} was expected")
    return array.reshape(shape)


class BaseLayer:
    """Subclass this, and write `forward` and `backward` in plain array code.

    Declare what should be trained with `add_parameter`, and have `backward` put its gradient in
    `self.gradients`: then any optimizer trains it, and a network passes an `lr` of 0. A layer that
    declares nothing is passed the current learning rate, to take its own step with.
    """

    training = True
    """False while a network predicts or evaluates."""

    takes_sequences = False
    """Whether it needs the middle axis of (n, 1, width)."""

    takes_tokens = False
    """Whether its input is whole numbers, which have no gradient."""

    def forward(self, x: Array) -> Array:
        """The output for a batch, whose first axis is its samples."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward(x)")

    def backward(self, output_error: Array, lr: float | None = None) -> Array:
        """The gradient of the last `forward`'s input, given that of its output."""
        raise NotImplementedError(f"{type(self).__name__} does not define backward(error, lr)")

    @cached_property
    def _parameters(self) -> dict[str, Parameter]:
        return {}

    @cached_property
    def gradients(self) -> dict[str, Array]:
        """Each parameter's gradient from the last `backward`, by name."""
        return {}

    def add_parameter(self, name: str, initial: Any) -> None:
        """Make `self.<name>` an array that optimizers train."""
        parameter = Parameter(as_real_array(initial, name).shape)
        parameter.assign(initial, name)
        self.__dict__.pop(name, None)
        self._parameters[name] = parameter

    def named_parameters(self) -> dict[str, Parameter]:
        return self._parameters

    @property
    def sublayers(self) -> Sequence[BaseLayer]:
        """The layers that this one records as its parts."""
        return ()

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_parameters", ()):
            return self._parameters[name].value
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._parameters:
            self._parameters[name].assign(value, f"{type(self).__name__}.{name}")
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """With NumPy arrays only, so that it loads where there is no GPU."""
        return with_arrays_on(self.__dict__, "cpu")

    def __copy__(self) -> BaseLayer:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def print_params(self) -> None:
        print(self)
        for name, parameter in self.named_parameters().items():
            print(f"{name} {parameter.shape}:\n{parameter.value}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @property
    def runs_in_python(self) -> bool:
        """Whether a step has to leave compiled code for this layer."""
        return True

    @property
    def keeps_batch(self) -> bool:
        """Whether it holds a batch on itself between `forward` and `backward`."""
        return True

    def fixed_settings(self) -> tuple[object, ...]:
        """What a recorded step takes as fixed. When it changes, the step is recorded again."""
        return ()

    def acts_as(self, name: str) -> bool:
        """Whether it is, or by the look of its output could be, that built-in activation."""
        if not self.runs_in_python or self.named_parameters():
            return False
        probe, twin = np.linspace(-6, 6, 12).reshape(3, 4) ** 3 / 20, copy.copy(self)
        try:
            with _mode(reachable([twin]), training=False), np.errstate(all="ignore"):
                return np.allclose(
                    twin.forward(probe.copy()), FUNCTIONS[name][0](probe), 1e-5, 1e-7
                )
        except Exception:  # it needs another shape or device, so it is not
            return False

    def record_into(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        """Add this layer to a step, as calls to `forward` and `backward`."""
        name, training = type(self).__name__, ops.training
        parameters = {key: p for key, p in self.named_parameters().items() if p.trainable}
        family = reachable([self])
        shape = self._probe(ops, x.shape)

        def forward(batch: Array) -> Array:
            with _mode(family, training):
                return shaped(self.forward(batch), shape, f"{name}.forward")

        def backward(error: Array, rate: Array) -> tuple[Array, ...]:
            for key in parameters:
                self.gradients.pop(key, None)
            result = self.backward(error, 0.0 if parameters else rate.item())
            if missing := [key for key in parameters if key not in self.gradients]:
                raise ValueError(f"{name}.backward did not set self.gradients[{missing[0]!r}]")
            return shaped(result, x.shape, f"{name}.backward"), *(
                shaped(self.gradients[key], parameter.shape, f"{name}'s gradient of {key}")
                for key, parameter in parameters.items()
            )

        def record_backward(error: Value) -> Value:
            shapes = [x.shape, *(parameter.shape or (1,) for parameter in parameters.values())]
            results = ops.call(backward, error, ops.rate, shapes=shapes)
            input_error, *gradients = results if parameters else (results,)
            for parameter, gradient in zip(parameters.values(), gradients, strict=True):
                ops.add_gradient(parameter, gradient)
            return input_error

        return ops.call(forward, x, shapes=[shape]), record_backward

    def _probe(self, ops: Ops, shape: Shape) -> Shape:
        """Learn the output's shape from a stand-in, so that this layer's state is not disturbed."""
        twin = copy.copy(self)
        with _mode(reachable([twin]), training=False), np.errstate(all="ignore"):
            output = np.shape(twin.forward(ops.xp.ones(shape, ops.dtype)))
        if output[:1] != shape[:1]:
            raise ValueError(f"forward turned a batch of shape {shape} into one of {output}")
        return output if len(output) > 1 else (*output, 1)


def walk(layers: Iterable[BaseLayer]) -> Iterator[BaseLayer]:
    """Every layer that a step records, in order."""
    for layer in layers:
        yield layer
        yield from walk(layer.sublayers)


def reachable(layers: Iterable[BaseLayer]) -> list[BaseLayer]:
    """Those of `walk`, then any that a user's layer holds and calls itself. Each comes once."""
    found = list({id(layer): layer for layer in walk(layers)}.values())
    for layer in found:  # which grows
        for value in vars(layer).values() if layer.keeps_batch else ():
            held = (item for item in members(value) if isinstance(item, BaseLayer))
            found += (inner for inner in walk(held) if all(inner is not seen for seen in found))
    return found


def members(value: Any) -> Iterable[Any]:
    """What a plain container holds, or else the value itself."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else (value,)


@contextlib.contextmanager
def _mode(layers: Sequence[BaseLayer], training: bool) -> Iterator[None]:
    before = [layer.training for layer in layers]
    try:
        for layer in layers:
            vars(layer)["training"] = training
        yield
    finally:
        for layer, was in zip(layers, before, strict=True):
            vars(layer)["training"] = was


def record_chain(
    ops: Ops, layers: Iterable[BaseLayer], x: Value
) -> tuple[list[Value], list[Backward]]:
    """Apply layers in order. Returns the input and each output, and each layer's way back."""
    values, backwards = [x], []
    for index, layer in enumerate(layers):
        try:
            output, backward = layer.record_into(ops, values[-1])
        except ValueError as error:
            raise ValueError(
                f"layer {index}, {layer!r}, cannot take an input of shape "
                f"{batch_shape(values[-1].shape[1:])}: {error}"
            ) from error
        # Only a first layer checks the input, and for itself: one that hands it on has not.
        values.append(copy.copy(output) if output is ops.checked_input else output)
        backwards.append(backward)
    return values, backwards


def batch_shape(sample: Sequence[object]) -> str:
    return f"({', '.join(map(str, ('n', *sample)))})"


class FusedLayer(BaseLayer):
    """A layer written once, in `apply`. Alone it runs at once; in a network it is compiled."""

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        """The output, and the function that takes its gradient back."""
        raise NotImplementedError

    def check_input(self, samples: Array) -> None:
        """Raise if a value in this matrix, with a row a sample, is one that it cannot take."""

    def seed_alone(self, random: Callable[[], np.random.Generator]) -> None:
        """Give it a stream for `forward`, unless it has begun one. A recorded step needs none."""
        if "_random" not in vars(self):
            self._random = random()

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng()

    def forward(self, x: Array) -> Array:
        x = as_float_array(x, "x").copy()
        ops = Immediate(get_array_module(x), x.dtype, self.training, self._random)
        try:
            output, backward = self.apply(ops, ops.xp.atleast_1d(x))
        except ValueError as error:
            raise ValueError(
                f"{self!r} cannot take an input of shape {x.shape}: {error}"
            ) from error
        self._last_call = ops, backward, output.shape
        return output.copy()  # the caller may edit it, and `backward` may read it

    def backward(self, output_error: Array, lr: float | None = None) -> Array:
        if "_last_call" not in self.__dict__:
            raise ValueError(f"{self!r}: call forward before backward")
        rate = 0.0 if lr is None else not_negative("lr", lr)
        ops, backward, shape = self._last_call
        error = as_real_array(output_error, "output_error")
        if squeezed(error.shape) != squeezed(shape):
            raise ValueError(f"{self!r} gave an output of shape {shape}, not {error.shape}")
        ops.gradients.clear()
        ops.rate[...] = rate
        input_error = backward(ops.constant(error).reshape(shape))
        for layer in walk([self]):
            for name, parameter in layer.named_parameters().items():
                if parameter.trainable:
                    layer.gradients[name] = ops.gradients[parameter].reshape(parameter.shape)
        for parameter, gradient in ops.gradients.items() if rate else ():
            parameter.value[...] -= beside(
                rate * gradient.reshape(parameter.shape), parameter.value
            )
        return input_error

    @property
    def keeps_batch(self) -> bool:
        """True of a subclass that overrides `forward` or `backward`."""
        kind = type(self)
        return kind.forward is not FusedLayer.forward or kind.backward is not FusedLayer.backward

    @property
    def runs_in_python(self) -> bool:
        return self.keeps_batch

    def record_into(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        return super().record_into(ops, x) if self.keeps_batch else self.apply(ops, x)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if not name.startswith("_"):
            revision.advance()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_last_call"}

    def __repr__(self) -> str:
        """`fixed_settings` are the constructor's arguments, in order."""
        defaults = list(inspect.signature(type(self)).parameters.values())
        settings = self.fixed_settings()
        if len(defaults) != len(settings):  # a subclass with a constructor of its own
            return f"{type(self).__name__}({', '.join(map(repr, settings))})"
        shown = [
            repr(value) if index == 0 or known.default is known.empty else f"{known.name}={value!r}"
            for index, (known, value) in enumerate(zip(defaults, settings, strict=True))
            if index == 0 or value != known.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"
