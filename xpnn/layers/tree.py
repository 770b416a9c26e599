"""Finding the layers inside layers, and what they hold."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, get_array_module
from xpnn.checks import not_negative
from xpnn.parameter import Parameter


class Node:
    """The side of a layer that makes it part of a tree."""

    trainable = True
    """Set it to False to freeze this layer and all that it holds."""

    lr_scale = 1.0
    """Multiplies the learning rate of this layer and all that it holds."""

    _parameters: dict[str, Parameter]

    def named_parameters(self) -> dict[str, Parameter]:
        """Its parameters, by name. Each one's array is its `value`."""
        return self._parameters

    @property
    def sublayers(self) -> Sequence[Any]:
        """The layers that this one records as its parts."""
        return ()

    @property
    def is_users(self) -> bool:
        """Whether a user wrote its `forward` or `backward`, which may read any attribute."""
        return True


def walk(layers: Iterable[Any]) -> Iterator[Any]:
    """Every layer that a step records, in order."""
    for layer in layers:
        yield layer
        yield from walk(layer.sublayers)


def reachable(layers: Iterable[Any]) -> list[Any]:
    """Those of `walk`, then any that a user's layer holds and calls itself. Each comes once."""
    found = list({id(layer): layer for layer in walk(layers)}.values())
    seen = set(map(id, found))
    for layer in found:  # which grows
        for inner in walk(_held_in(vars(layer).values(), set())) if layer.is_users else ():
            if id(inner) not in seen:
                seen.add(id(inner))
                found.append(inner)
    return found


def _held_in(values: Iterable[Any], opened: set[int]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, Node):
            yield value
        elif type(value) not in (float, int, np.ndarray) and id(value) not in opened:
            opened.add(id(value))
            if isinstance(value, list | tuple | dict | deque):
                yield from _held_in(value.values() if isinstance(value, dict) else value, opened)
            elif isinstance(value, MethodType):
                yield from _held_in([value.__self__], opened)
            elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
                names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
                yield from _held_in([getattr(value, name, None) for name in names], opened)


def parameters_of(layers: Iterable[Any]) -> list[Parameter]:
    """Each one once, even if its layer is used twice."""
    return list(
        dict.fromkeys(p for layer in reachable(layers) for p in layer.named_parameters().values())
    )


def is_frozen(layer: Any) -> bool:
    """By its own setting. A user's layer may have another use for that name, such as a list."""
    return isinstance(layer.trainable, int | np.bool_) and not layer.trainable


def frozen_in(layers: Iterable[Any]) -> dict[int, Any]:
    """With all that they hold. By `id`, since a user's layer need not be hashable."""
    return {id(layer): layer for layer in reachable(filter(is_frozen, reachable(layers)))}


def rate_scales(layers: Iterable[Any]) -> dict[int, float]:
    """For each layer, by `id`, whose rate is not the optimizer's own."""
    scales: dict[int, float] = {}
    for layer in reachable(layers):
        if layer.lr_scale != 1:
            scale = not_negative(f"the lr_scale of {layer!r}", layer.lr_scale)
            for member in reachable([layer]):
                scales[id(member)] = scales.get(id(member), 1) * scale
    return scales


def members(value: Any) -> Iterable[Any]:
    """What a plain container holds, or else the value itself."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else (value,)


def holds_floats(value: object) -> bool:
    is_array = isinstance(value, get_array_module(value).ndarray)
    return isinstance(value, float | np.floating) or (is_array and value.dtype.kind == "f")  # type: ignore[attr-defined]


def own_values(layer: Any) -> dict[str, Array]:
    """What a user's layer may be training without having declared it."""
    return {
        name: value
        for name, value in vars(layer).items()
        if name != "gradients" and (held := list(members(value))) and all(map(holds_floats, held))
    }
