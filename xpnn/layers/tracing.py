"""Layers inside traced code."""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, Shape, as_real_array, to_host
from xpnn.backend.devices import array_module
from xpnn.backend.ops import Ops
from xpnn.backend.recorder import Recorder
from xpnn.backend.views import Value
from xpnn.data.fields import named_parts
from xpnn.layers.adapter import Adapter
from xpnn.layers.base import Backward, BaseLayer, FusedLayer, batch_shape
from xpnn.layers.input import input_shape
from xpnn.layers.masking import require_mask_shape, require_no_hidden_steps, require_same_steps
from xpnn.layers.tree import parameters_of, reachable
from xpnn.tracing import blocks, elementwise, indexing, masks, products, reductions  # noqa: F401
from xpnn.tracing.array import Traced, lift
from xpnn.tracing.tape import current, recording, user_site


def called(layer: BaseLayer, value: Any) -> Any:
    """A dict's items are the layer's keywords."""
    return layer.forward(**value) if isinstance(value, dict) else layer.forward(value)


def through_network(net: Any, x: Any) -> Any:
    """With the shapes that `predict` takes and gives."""
    value: Any = {name: lift(part) for name, part in x.items()} if isinstance(x, dict) else lift(x)
    if not isinstance(value, dict):
        shape = input_shape(net.layers, value.shape[1:])
        value = value.astype(float).reshape(len(value), *shape)
    tape = current()
    outer, tape.network_input = tape.network_input, None if isinstance(x, dict) else value.node
    for layer in net.layers:
        is_vector = named_parts(value) is None and np.ndim(value) == 1
        value = called(layer, value.reshape(-1, 1) if is_vector and not layer.is_traced else value)
    tape.network_input = outer
    return value.reshape(-1, 1) if named_parts(value) is None and np.ndim(value) == 1 else value


def attributes_in_trace(one: Any) -> dict[str, Any]:
    """A layer of the network is in its mode. One with its own `backward` is not looked into."""
    if not isinstance(one, BaseLayer):
        return {}
    tape = current()
    mode = {"training": tape.training} if id(one) in tape.owned else {}
    return mode | ({"forward": partial(_opaque, one)} if one.has_own_backward else {})


def through_built_in(layer: FusedLayer, x: Any, mask: Any = None) -> Traced:
    """One that is in no network, as in `Dropout(0.5)(x)`, takes the mode of the code around it."""
    if mask is not None:
        require_mask_shape(lift(mask).shape, lift(x).shape)
        x = masks.by_hand(lift(x), mask)
    if "training" in vars(layer):
        return layer.trace(lift(x))
    vars(layer)["training"] = current().training
    try:
        return layer.trace(lift(x))
    finally:
        del vars(layer)["training"]


def _opaque(layer: BaseLayer, x: Any) -> Traced:
    return as_block(layer, lift(x), in_python=True)


@contextlib.contextmanager
def _mode(ops: Ops, layer: BaseLayer, training: bool, is_owned: bool) -> Iterator[None]:
    before = ops.training, ops.frozen
    ops.training = training
    if not is_owned:
        ops.frozen = {**ops.frozen, **{id(member): member for member in reachable([layer])}}
    try:
        yield
    finally:
        ops.training, ops.frozen = before


def as_block(layer: BaseLayer, x: Traced, in_python: bool = False) -> Traced:
    """The layer records itself, as it would in a network of built-in layers."""
    tape = current()
    is_owned = id(layer) in tape.owned
    training = tape.training if is_owned and in_python else layer.training

    def record(ops: Ops, value: Value) -> tuple[Value, Backward]:
        with _mode(ops, layer, training, is_owned):
            if in_python:
                return BaseLayer.record_into(layer, ops, value)
            assert isinstance(layer, FusedLayer)
            return layer.apply(ops, value)

    x = x.astype(float) if x.ndim > 1 else x.astype(float).reshape(-1, 1)
    may_mix = in_python and masks.is_unheeded(x)
    mask = masks.of(x) if may_mix or any(one.mixes_steps for one in reachable([layer])) else None
    parameters = parameters_of([layer]) if in_python else list(layer._parameters.values())
    with recording(None), _as_usual(layer):
        scratch = Recorder(array_module(tape.device), tape.dtype, training)
        scratch.mask = given = None if mask is None else scratch.empty(mask.shape)
        try:
            output = record(scratch, scratch.empty(x.shape))[0]
            require_same_steps(scratch.mask, output)
        except ValueError as error:
            raise ValueError(
                f"{layer!r} cannot take an input of shape {batch_shape(x.shape[1:])}: {error}"
            ) from error
    nodes = [blocks.read(parameter).node for parameter in parameters]
    copies = tuple(tape.constants[node].tobytes() for node in nodes if node in tape.constants)
    which = id(layer) if parameters or in_python else id(type(layer))
    key = which, repr(layer.fixed_settings()), training, copies, tape.next_serial()
    runs_backward = in_python and is_owned
    part = blocks.Block(key, repr(layer), record, parameters, user_site(), runs_backward, layer)
    y = blocks.block(part, x, output.shape, mask)
    if mask is not None and scratch.mask is not given:
        mask = scratch.mask and blocks.mask_from(y)
    if given is not None:
        tape.masks.put(y.node, None if mask is None else mask.node)
    return y


@contextlib.contextmanager
def _as_usual(layer: BaseLayer) -> Iterator[None]:
    """With its own `forward`, and so for the layers that it holds."""
    family = (vars(member) for member in reachable([layer]) if member.has_own_backward)
    hidden = [(own, own.pop("forward")) for own in family if "forward" in own]
    try:
        yield
    finally:
        for own, forward in hidden:
            own["forward"] = forward


def in_python(layer: BaseLayer, value: Any) -> Any:
    """For a layer that cannot be traced: a step stops to call it, and has no way back."""
    tape, parts = current(), named_parts(value)
    inputs, training = [value] if parts is None else list(parts.values()), tape.training
    dtypes = [one.dtype for one in inputs]

    def run(target: BaseLayer, *arrays: Array) -> Any:
        typed = [to_host(a).astype(dtype) for a, dtype in zip(arrays, dtypes, strict=True)]
        with Adapter(target, training, {}).calling():
            return called(target, _like(value, typed))

    with recording(None), np.errstate(all="ignore"):
        example = run(copy.copy(layer), *(np.ones(one.shape) for one in inputs))
    shapes: list[Shape] = [array.shape for array in _arrays(example, layer)]

    def call(*arrays: Array) -> tuple[Array, ...]:
        results = _arrays(run(layer, *arrays), layer)
        if (found := [array.shape for array in results]) != shapes:
            raise ValueError(f"{layer!r}.forward returned shapes {found}, and before that {shapes}")
        return tuple(results)

    def record(ops: Ops, *values: Value) -> list[Value]:
        require_no_hidden_steps(ops, reachable([layer]))
        if parts is None:
            Adapter(layer, training, {}).require_stepwise(ops, value.shape)
        results = ops.call(call, *values, shapes=shapes)
        return list(results) if len(shapes) > 1 else [results]

    part = blocks.Block((id(layer), training, tape.next_serial()), repr(layer), record, layer=layer)
    return _like(example, blocks.call(part, inputs, shapes))


def _arrays(result: Any, layer: BaseLayer) -> list[Array]:
    if result is None:
        raise TypeError(f"{type(layer).__name__}.forward returned None")
    parts = named_parts(result) or {0: result}
    return [as_real_array(part, f"the result of {layer!r}") for part in parts.values()]


def _like(pattern: Any, arrays: list[Any]) -> Any:
    if isinstance(pattern, dict):
        return dict(zip(pattern, arrays, strict=True))
    return tuple(arrays) if isinstance(pattern, tuple | list) else arrays[0]
