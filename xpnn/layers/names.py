"""Naming parameters by where they lie in a network, as `"0.hidden.1.weights"`."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xpnn.layers.tree import Node, reachable
from xpnn.parameter import Parameter


class Named(NamedTuple):
    path: str
    layer: Any


def _layers_in(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if id(value) in seen or not isinstance(value, Node | list | tuple | dict):
        return
    seen.add(id(value))
    if isinstance(value, Node):
        yield path, value
        value = vars(value)
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _layers_in(item, f"{path}.{key}" if path else str(key), seen)


def parameter_names(layers: Sequence[Any]) -> dict[Parameter, Named]:
    """Each has its first path. A layer that no attribute, index or key leads to goes by class."""
    paths = {id(layer): path for path, layer in _layers_in(list(layers), "", set())}
    names: dict[Parameter, Named] = {}
    for layer in reachable(layers):
        for name, parameter in layer._parameters.items():
            path = paths.get(id(layer), type(layer).__name__)
            names.setdefault(parameter, Named(f"{path}.{name}", layer))
    return names
