"""What every layer has, and the two kinds: written in array code, or written against `Ops`."""

from __future__ import annotations  # or they would import numpy.random

import copy
import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property
from typing import Any, Self, TypeAlias

import numpy as np

from xpnn import revision
from xpnn.backend.arrays import (
    Array,
    as_float_array,
    as_real_array,
    beside,
    get_array_module,
    squeezed,
    with_arrays_on,
)
from xpnn.backend.ops import Immediate, Ops
from xpnn.backend.padded import derived, has_lost_mask, remember_mask, remembered_mask
from xpnn.backend.views import Value
from xpnn.checks import between, is_built_in, not_negative, require_setting, switch
from xpnn.layers.adapter import Adapter, running
from xpnn.layers.masking import (
    checked_mask,
    finite_at_padding,
    require_no_hidden_steps,
    require_same_steps,
)
from xpnn.layers.tree import Node, frozen_in, parameters_of, reachable, walk
from xpnn.parameter import Parameter
from xpnn.tracing.tape import active, refusal

Backward: TypeAlias = Callable[[Value], Value]
"""From the gradient of a layer's output to that of its input."""


class BaseLayer(Node):
    """Subclass this, and write `forward` in plain NumPy. It is traced, differentiated and compiled.

    Declare arrays to train with `add_parameter`. Layers that it holds are trained too:

        class Gated(BaseLayer):
            def __init__(self, size):
                self.value, self.gate = FCLayer(size, size), FCLayer(size, size)
                self.add_parameter("gain", np.ones(size))

            def forward(self, x):
                return self.gain * self.value(x) * xpnn.sigmoid(self.gate(x))

    A layer that also writes `backward` runs in Python instead. That method puts each declared
    parameter's gradient in `self.gradients`, and is passed an `lr` of 0; a layer that declares
    nothing is passed the current learning rate, to take its own step with.
    """

    training = True
    """True while `fit` calls it, and else false once it is in a network, unless you set it."""

    gives_probabilities: bool | None = None
    """Whether a cross-entropy should read its output as probabilities or as logits, if it is last.

    With None, the output itself tells.
    """

    takes_sequences = False
    """Whether it needs the middle axis of (n, 1, width)."""

    takes_tokens = False
    """Whether its input is whole numbers, which have no gradient."""

    mixes_steps = False
    """Whether a built-in layer looks across steps, and so has to honour `ops.mask`."""

    _is_in_network = False

    def forward(self, x: Array) -> Array:
        """The output for a batch, whose first axis is its samples."""
        raise NotImplementedError(f"{type(self).__name__} does not define forward(x)")

    def __call__(self, *inputs: Any, **named_inputs: Any) -> Any:
        """The same as `forward`."""
        return self.forward(*inputs, **named_inputs)

    def backward(self, output_error: Array, lr: float | None = None) -> Array:
        """The gradient of the last `forward`'s input, given that of its output."""
        raise NotImplementedError(f"{type(self).__name__} does not define backward(error, lr)")

    @cached_property
    def _parameters(self) -> dict[str, Parameter]:  # type: ignore[override]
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

    def __getattr__(self, name: str) -> Any:
        if name in self.__dict__.get("_parameters", ()):
            return self._parameters[name].lend()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._parameters:
            self._parameters[name].assign(value, f"{type(self).__name__}.{name}")
            return
        if hasattr(type(value), "activated"):
            raise refusal(
                f"a traced array has no values to keep in self.{name}",
                "use a local variable, return it as a further output, or write a backward",
            )
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """With NumPy arrays only, so that it loads where there is no GPU."""
        return with_arrays_on(self.__dict__, "cpu")

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def print_params(self) -> None:
        """Print the name, shape and values of each parameter."""
        print(self)
        for name, parameter in self.named_parameters().items():
            print(f"{name} {parameter.shape}:\n{parameter.value}")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @property
    def has_own_backward(self) -> bool:
        """Whether a user has written its `backward`."""
        backward = vars(self).get("backward", type(self).backward)
        return backward not in (BaseLayer.backward, FusedLayer.backward)

    @property
    def is_traced(self) -> bool:
        """Whether it has code of the user's, from which its gradient has to be worked out."""
        return self.is_users and not self.has_own_backward

    @property
    def runs_in_python(self) -> bool:
        """Whether a step has to leave compiled code for this layer."""
        return self.has_own_backward

    def _watched(self) -> list[str]:
        """The attributes that a trace of it depends on, whether or not its code names them."""
        return ["_parameters", "trainable", "lr_scale", "gives_probabilities", "training"]

    def fixed_settings(self) -> tuple[object, ...]:
        """What a recorded step takes as fixed. When it changes, the step is recorded again."""
        return ()

    def record_into(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        """Add this layer to a step."""
        require_no_hidden_steps(ops, reachable([self]))
        return Adapter(self, ops.training, ops.frozen).record(ops, x)


def record_chain(
    ops: Ops, layers: Iterable[BaseLayer], x: Value, first: int = 0
) -> tuple[list[Value], list[Backward]]:
    """Apply layers in order. Returns the input and each output, and each layer's way back."""
    values, backwards = [x], []
    for index, layer in enumerate(layers, first):
        try:
            output, backward = layer.record_into(ops, values[-1])
            require_same_steps(ops.mask, output)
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


_MARKS = {"trainable": switch, "lr_scale": not_negative, "training": switch}
_signature: Callable[[type], inspect.Signature] = cache(inspect.signature)


def argument_names(kind: type) -> list[str]:
    return list(_signature(kind).parameters)


class FusedLayer(BaseLayer):
    """A layer written once, in `apply`. Alone it runs at once; in a network it is compiled."""

    checks_input = False
    """Whether a network that starts with it must show it the data, through `check_input`."""

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        """The output, and the function that takes its gradient back."""
        raise NotImplementedError

    def check_input(self, samples: Array) -> None:
        """Raise if a value in this matrix, with a row a sample, is one that it cannot take."""

    def scale_weights(self, factor: float) -> Self:
        """Multiply its weights, and those of the layers inside it, but no bias. Returns the layer.

        Before the layer joins a network, the network's seed still decides what is multiplied.
        """
        factor = between("factor", factor)
        layers = (layer for layer in walk([self]) if isinstance(layer, FusedLayer))
        own = (item for layer in layers for item in layer._parameters.items())
        if not (weights := {parameter for name, parameter in own if name.endswith("weights")}):
            raise ValueError(f"{self!r} has no weights to scale")
        for parameter in weights:
            parameter.scale(factor)
        return self

    def seed_alone(self, random: Callable[[], np.random.Generator]) -> None:
        """Give it a stream for `forward`, unless it has begun one. A recorded step needs none."""
        if "_random" not in vars(self):
            self._random = random()

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng()

    def _holder(self) -> Adapter | None:
        """The user's layer through which a network is calling this one."""
        adapter = running.get()
        return adapter if adapter is not None and adapter.holds(self) else None

    def forward(self, x: Array, *, mask: Array | None = None) -> Array:
        """For padded sequences, `mask` is (n, length), and true where a step counts."""
        if active.get() is not None:
            from xpnn.layers.tracing import through_built_in

            return through_built_in(self, x, mask)
        is_lost = mask is None and has_lost_mask(x)
        known = remembered_mask(x, is_lost and any(one.mixes_steps for one in reachable([self])))
        x, holder = as_float_array(x, "x").copy(), self._holder()
        ops = Immediate(get_array_module(x), x.dtype, self.training, lambda: self._random)
        ops.frozen = frozen_in([self]) if holder is None else holder.frozen
        try:
            if mask is not None:
                ops.mask = ops.constant(checked_mask(mask, x.shape))
                x = finite_at_padding(x, ops.mask)
            elif known is not None:
                ops.mask = ops.constant(known[:, :, None])
            output, backward = self.apply(ops, ops.xp.atleast_1d(x))
        except ValueError as error:
            raise ValueError(
                f"{self!r} cannot take an input of shape {x.shape}: {error}"
            ) from error
        if holder is None:
            self._last_call = ops, backward, output.shape
        else:
            holder.note_forward(self, (ops, backward, output.shape))
        # A copy, since the caller may edit it and `backward` may read it.
        return derived(output.copy(), ()) if is_lost else remember_mask(output.copy(), ops.mask)

    def backward(self, output_error: Array, lr: float | None = None) -> Array:
        holder = self._holder()
        call = vars(self).get("_last_call") if holder is None else holder.last_calls.get(id(self))
        if call is None:
            raise ValueError(f"{self!r}: call forward before backward")
        rate = 0.0 if lr is None else not_negative("lr", lr)
        ops, backward, shape = call
        error = as_real_array(output_error, "output_error")
        if squeezed(error.shape) != squeezed(shape):
            raise ValueError(f"{self!r} gave an output of shape {shape}, not {error.shape}")
        ops.gradients.clear()
        ops.rate[...] = rate
        input_error = backward(ops.constant(error).reshape(shape))
        gradients = {p: gradient.reshape(p.shape) for p, gradient in ops.gradients.items()}
        if holder is None:
            self._take_step(gradients, rate)
        else:
            holder.note_backward(self)
            gradients = {p: holder.summed(p, gradient) for p, gradient in gradients.items()}
        for layer in reachable([self]) if self.sublayers else [self]:
            for name, parameter in layer.named_parameters().items():
                if parameter in gradients:
                    layer.gradients[name] = gradients[parameter]
        return input_error

    def _take_step(self, gradients: dict[Parameter, Array], rate: float) -> None:
        fixed = parameters_of(frozen_in([self]).values())
        trained = [p for p in gradients if p.trainable and p not in fixed]
        if trained and not rate and (adapter := running.get()) is not None:
            adapter.warn_of_untrained(self)
        for parameter in trained if rate else ():
            parameter.value[...] -= beside(rate * gradients[parameter], parameter.value)

    @property
    def is_users(self) -> bool:
        """True of a subclass that overrides `forward` or `backward`."""
        kind = type(self)
        if kind.forward is FusedLayer.forward and kind.backward is FusedLayer.backward:
            return False
        own: Any = self._built_in_class()
        return kind.forward is not own.forward or kind.backward is not own.backward

    def _watched(self) -> list[str]:
        settings = argument_names(self._built_in_class())
        return [*super()._watched(), *settings]

    def _announces_edits(self) -> bool:
        """Whether nothing that it reads can change without a new revision."""
        has_code = self.is_traced or self.runs_in_python or bool(self.sublayers)
        return self._is_in_network and is_built_in(self) and not has_code

    def _built_in_class(self) -> type:
        return next(kind for kind in type(self).__mro__ if kind.__module__.startswith("xpnn."))

    def trace(self, x: Array) -> Array:
        """`forward` in traced code. A layer that gives it in array code has every derivative."""
        from xpnn.layers.tracing import as_block

        return as_block(self, x)

    def record_into(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        return super().record_into(ops, x) if self.is_users else self.apply(ops, x)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in self._parameters:
            return super().__setattr__(name, value)
        super().__setattr__(name, self._checked_setting(name, value))
        if self._is_in_network:
            revision.advance()

    def _checked_setting(self, name: str, value: Any) -> Any:
        """An edit must be one that takes effect. A user's subclass may keep what it likes."""
        if not is_built_in(self):
            return value
        kind = type(self)
        arguments = argument_names(kind)
        require_setting(self, name, [*self._parameters, *arguments, *_MARKS])
        if name not in arguments:
            return _MARKS[name](name, value)
        if name not in vars(self):  # the constructor is setting it
            return value
        twin = kind(**dict(zip(arguments, self.fixed_settings(), strict=True)) | {name: value})
        own = self._parameters
        if twin._parameters.keys() != own.keys() or any(
            p.shape != own[key].shape for key, p in twin._parameters.items()
        ):
            raise AttributeError(
                f"the {name} of {self!r} sets the shape of its weights, so it cannot change; "
                "put a new layer in its place"
            )
        return getattr(twin, name)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in super().__getstate__().items() if key != "_last_call"}

    def __repr__(self) -> str:
        """`fixed_settings` are the constructor's arguments, in order."""
        defaults = list(_signature(type(self)).parameters.values())
        settings = self.fixed_settings()
        if len(defaults) != len(settings):  # a subclass with a constructor of its own
            return f"{type(self).__name__}({', '.join(map(repr, settings))})"
        shown = [
            repr(value) if index == 0 or known.default is known.empty else f"{known.name}={value!r}"
            for index, (known, value) in enumerate(zip(defaults, settings, strict=True))
            if index == 0 or value != known.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"
