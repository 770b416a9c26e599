"""Running a layer that writes its own `forward` and `backward` as part of a step."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, Shape, as_real_array, squeezed, to_host
from xpnn.backend.carried import CANNOT_CARRY
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value
from xpnn.layers.tree import own_values, parameters_of, reachable
from xpnn.parameter import Parameter, assigning_in_place

running: ContextVar[Adapter | None] = ContextVar("running", default=None)
"""Set while a network is calling a user's layer, for the built-in layers that this one calls."""


def shaped(result: Any, shape: Shape, origin: str) -> Array:
    """What a user's code returned, in the shape that it must have. It is never broadcast."""
    if result is None:
        raise TypeError(f"{origin} returned None, not an array of shape {shape}")
    array = as_real_array(result, f"the result of {origin}")
    if squeezed(array.shape) != squeezed(shape):
        raise ValueError(f"{origin} returned shape {array.shape}, where {shape} was expected")
    return array.reshape(shape)


class Adapter:
    """A user's layer and the layers that it holds. The optimizer trains all that they declare."""

    def __init__(self, layer: Any, training: bool, frozen: Mapping[int, Any]) -> None:
        self.layer, self.training, self.frozen = layer, training, frozen
        self._family = {id(member): member for member in reachable([layer])}
        self.last_calls: dict[int, Any] = {}
        """Each held built-in layer's last `forward`. Kept here, two holders can share a layer."""
        self._unanswered: Counter[int] = Counter()
        self._answered: set[int] = set()
        self._totals: dict[Parameter, Array] = {}

    def holds(self, layer: Any) -> bool:
        return id(layer) in self._family

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        before = [(vars(member), member.training) for member in self._family.values()]
        tokens = running.set(self), assigning_in_place.set(True)
        try:
            for attributes, _ in before:
                attributes["training"] = self.training
            yield
        finally:
            for attributes, was in before:
                attributes["training"] = was
            running.reset(tokens[0])
            assigning_in_place.reset(tokens[1])

    def note_forward(self, layer: Any, call: Any) -> None:
        self.last_calls[id(layer)] = call
        self._unanswered[id(layer)] += 1
        self._answered.discard(id(layer))

    def note_backward(self, layer: Any) -> None:
        if id(layer) in self._answered and self._unanswered[id(layer)] > 0:
            raise ValueError(
                f"{type(self.layer).__name__} calls {layer!r} on several inputs, but a layer "
                "remembers only its last; call forward on each input again just before its "
                "backward, or stack the inputs into one call"
            )
        self._unanswered[id(layer)] -= 1
        self._answered.add(id(layer))

    def summed(self, parameter: Parameter, gradient: Array) -> Array:
        """With its gradients from earlier calls in this step."""
        if parameter in self._totals:
            gradient = self._totals[parameter] + gradient
        self._totals[parameter] = gradient
        return gradient

    def warn_of_untrained(self, layer: Any) -> None:
        name = type(self.layer).__name__
        warnings.warn(
            f"{name}.backward calls {layer!r}, which nothing trains. Keep it in an attribute of "
            f"the {name}, or in a list or dict there; or set its trainable to False",
            stacklevel=3,
        )

    def record(self, ops: Ops, x: Value) -> tuple[Value, Callable[[Value], Value]]:
        """Add the layer to a step, as calls to `forward` and `backward`."""
        shape, origin = self._output_shape(ops, x.shape), f"{type(self.layer).__name__}.forward"
        self.require_stepwise(ops, x.shape)
        self._sort_parameters()
        scale = ops.rate_scales.get(id(self.layer), 1)

        def forward(batch: Array) -> Array:
            self._unanswered.clear()
            with self.calling():
                return shaped(self.layer.forward(batch), shape, origin)

        def backward(error: Array, rate: Array) -> tuple[Array, ...]:
            input_error, found = self._backward(error, scale * rate.item(), x.shape)
            gradients = (found.get(parameter, 0) for parameter in self._trained)
            return input_error, *gradients, *(int(p in found) for p in self._optional)

        def record_backward(error: Value) -> Value:
            sizes = [parameter.shape or (1,) for parameter in self._trained]
            shapes = [x.shape, *sizes, *[(1, 1)] * len(self._optional)]
            results = ops.call(backward, error, ops.rate, shapes=shapes)
            input_error, *gradients = results if self._trained else (results,)
            counts = dict(zip(self._optional, gradients[len(sizes) :], strict=True))
            for parameter, gradient in zip(self._trained, gradients, strict=False):
                ops.add_gradient(parameter, gradient, counts.get(parameter))
            return input_error

        return ops.call(forward, x, shapes=[shape]), record_backward

    def _output_shape(self, ops: Ops, shape: Shape) -> Shape:
        """Learnt from a stand-in, so that the layer's own state is not disturbed."""
        twin = copy.copy(self.layer)
        with Adapter(twin, False, self.frozen).calling(), np.errstate(all="ignore"):
            output = np.shape(twin.forward(ops.xp.ones(shape, ops.dtype)))
        if output[:1] != shape[:1]:
            raise ValueError(f"forward turned a batch of shape {shape} into one of {output}")
        return output if len(output) > 1 else (*output, 1)

    def require_stepwise(self, ops: Ops, shape: Shape) -> None:
        """Python sees no mask and no state, so it must work on each step by itself."""
        is_plain = ops.mask is None and ops.carried is None
        if is_plain or len(shape) != 3 or not self._mixes_steps(ops, shape[2]):
            return
        if ops.carried is not None:
            raise ValueError(CANNOT_CARRY)
        raise ValueError(
            "it runs in Python and mixes the steps of padded sequences, so their padding would "
            "count; write only its forward, and leave padding out with xpnn.mask_of(x)"
        )

    def _mixes_steps(self, ops: Ops, width: int) -> bool:
        """Whether stand-ins give another answer for three steps at once than for each in turn."""

        def outputs(*pieces: Array) -> list[np.ndarray]:
            twin = copy.copy(self.layer)
            with Adapter(twin, False, self.frozen).calling(), np.errstate(all="ignore"):
                return [np.array(to_host(twin.forward(piece.copy())), float) for piece in pieces]

        x = ops.xp.asarray(np.random.default_rng(0).uniform(0.1, 0.9, (2, 3, width)), ops.dtype)
        try:
            (whole,), (again,) = outputs(x), outputs(x)
            parts = outputs(x[:, :1], x[:, 1:2], x[:, 2:])
        except Exception:  # it takes only some lengths or values, so nothing can be told
            return False
        keeps_steps = whole.shape[1:2] == (3,) and parts[0].shape[1:2] == (1,)
        joined = np.concatenate(parts, axis=1) if keeps_steps else parts[-1]
        is_same = partial(np.allclose, whole, rtol=1e-3, atol=1e-4, equal_nan=True)
        return is_same(again) and not (joined.shape == whole.shape and is_same(joined))

    def _sort_parameters(self) -> None:
        family = self._family.values()
        self._still = [member for member in family if id(member) in self.frozen]
        self._fixed = parameters_of(self._still)
        self._places = [
            (member, name, parameter)
            for member in family
            for name, parameter in member._parameters.items()
            if parameter.trainable and parameter not in self._fixed
        ]
        self._trained = list(dict.fromkeys(parameter for *_, parameter in self._places))
        # A held layer may be left out of a step, as an expert or a teacher is.
        self._optional = [p for p in self._trained if p not in self.layer._parameters.values()]
        self._needs_rate = any(
            member.is_users and not member.named_parameters() and id(member) not in self.frozen
            for member in family
        )

    def _backward(
        self, error: Array, rate: float, shape: Shape
    ) -> tuple[Array, dict[Parameter, Array]]:
        """The input's gradient, and those that the parameters were given."""
        rate = rate if self._needs_rate else 0.0
        self._totals.clear()
        for member, name, _ in self._places:
            member.gradients.pop(name, None)
        # The rate is meant for layers that declare nothing. Any other's own step is undone.
        declared = [p for member, _, p in self._places if member.is_users] if rate else []
        still = [member for member in self._still if member.is_users]
        declared += (parameter for member in still for parameter in member._parameters.values())
        before = {parameter: parameter.value.copy() for parameter in declared}
        undeclared = [(member, copy.deepcopy(own_values(member))) for member in still]
        with self.calling():
            result = self.layer.backward(error, rate)
        found = self._gradients()
        for parameter, value in before.items():
            if parameter in found or parameter in self._fixed:
                parameter.value[...] = value
        for member, values in undeclared:
            vars(member).update(values)
        return shaped(result, shape, f"{type(self.layer).__name__}.backward"), found

    def _gradients(self) -> dict[Parameter, Array]:
        found = {}
        for member, name, parameter in self._places:
            kind = type(member).__name__
            if name in member.gradients:
                origin = f"{kind}'s gradient of {name}"
                found[parameter] = shaped(member.gradients[name], parameter.shape, origin)
            elif member is self.layer:
                raise ValueError(f"{kind}.backward did not set self.gradients[{name!r}]")
        return found
