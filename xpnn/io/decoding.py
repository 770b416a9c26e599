"""From JSON and tensors back to layers: the reverse of `encoding`, trusting nothing."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from types import MethodType
from typing import Any, Protocol

import numpy as np

from xpnn.checks import named
from xpnn.io.container import DTYPES, MOST_LAYERS, TOO_MANY_LAYERS, Entry
from xpnn.io.vocabulary import BIT_GENERATORS, LAYERS, PURE_FUNCTIONS, SETTINGS, Missing
from xpnn.layers.base import BaseLayer
from xpnn.layers.normalisation import BatchNorm, LayerNorm
from xpnn.layers.recurrent import LSTM
from xpnn.parameter import Parameter
from xpnn_kernels.cpu.program import aligned

Node = dict[str, Any]

_DTYPES_BY_NAME = {dtype.name: dtype for dtype in DTYPES.values()}
# Their constructors fill arrays of these sizes. Other layers take no memory until they are used.
_FILLED_AT_ONCE = {BatchNorm: "size", LayerNorm: "size", LSTM: "hidden_size"}


def by_name(custom: Iterable[Any] | Mapping[str, Any] | Any) -> dict[str, Any]:
    if isinstance(custom, Mapping):
        return dict(custom)
    names: dict[str, Any] = {}
    for code in [custom] if callable(custom) else custom:
        name = getattr(code, "__name__", "")
        if not name.isidentifier() or names.setdefault(name, code) is not code:
            raise TypeError(
                f"custom takes classes and functions with names of their own, not {code!r}; "
                "for others pass a dict, whose keys xpnn.load(path) alone will tell you"
            )
    return names


class Tensors(Protocol):
    def claim(self, name: str) -> Entry: ...

    def read_into(self, name: str, array: np.ndarray) -> None: ...


class Decoder:
    """Arrays come empty, and `fill` reads them, so that a bad file is refused before that."""

    def __init__(self, tensors: Tensors, custom: Mapping[str, Any]) -> None:
        self._tensors, self._custom = tensors, custom
        self._made: dict[str, Any] = {}
        self._empty: list[tuple[str, np.ndarray]] = []
        self._layers = 0
        self.missing: dict[str, Missing] = {}
        self._forms: dict[str, Callable[[Node], Any]] = {
            "same": lambda node: self._made[node["same"]],
            "float": lambda node: float(node["float"]),
            "tuple": lambda node: tuple(map(self.value, node["tuple"])),
            "set": lambda node: self._keep(node, set(map(self.value, node["set"]))),
            "dtype": lambda node: named("dtype", node["dtype"], _DTYPES_BY_NAME),
            "number_type": lambda node: named("dtype", node["number_type"], _DTYPES_BY_NAME).type,
            "function": lambda node: PURE_FUNCTIONS[node["function"]],
            "list": self._list,
            "dict": self._dict,
            "array": self._array,
            "scalar": self._scalar,
            "parameter": self._parameter,
            "random": self._generator,
            "supplied": self._supplied,
            "method": self._method,
            "settings": self._settings,
            "layer": self._built_in_layer,
            "object": self._object,
        }

    def value(self, node: Any) -> Any:
        if type(node) is list:
            return list(map(self.value, node))
        if type(node) is not dict:
            return node
        form = next((key for key in node if key in self._forms), None)
        if form is None:
            raise ValueError(f"its description is damaged: nothing has the keys {list(node)[:5]}")
        return self._forms[form](node)

    def require_code(self) -> None:
        """Of the user's, for all that has been read so far."""
        if missing := self.missing:
            listed = ", ".join(f"{name} (at {code.place})" for name, code in missing.items())
            keys = ", ".join(f"{name!r}: ..." for name in missing)
            raise ValueError(
                f"it needs code of yours, which a file cannot hold: {listed}. Pass "
                f"custom={{{keys}}}, or list named classes and functions in custom=[...]"
            )

    def fill(self) -> None:
        while self._empty:
            self._tensors.read_into(*self._empty.pop())

    def _keep(self, node: Node, value: Any) -> Any:
        self._made[node["id"]] = value
        return value

    def _named(self, nodes: Node) -> dict[str, Any]:
        return {name: self.value(node) for name, node in nodes.items()}

    def _list(self, node: Node) -> list[Any]:
        items = self._keep(node, [])  # first, since an item may lead back to it
        items.extend(map(self.value, node["list"]))
        return items

    def _dict(self, node: Node) -> dict[Any, Any]:
        items = self._keep(node, {})
        items.update((self.value(key), self.value(item)) for key, item in node["dict"])
        return items

    def _array(self, node: Node) -> np.ndarray:
        shape, dtype = self._tensors.claim(node["id"])
        is_fortran = node["array"] == "F"
        array = aligned(np.empty, shape[::-1] if is_fortran else shape, dtype)
        array = array.T if is_fortran else array
        self._empty.append((node["id"], array))
        return self._keep(node, array)

    def _scalar(self, node: Node) -> Any:
        number = self._array(node["scalar"]).reshape(())
        self._tensors.read_into(*self._empty.pop())
        return number[()]

    def _parameter(self, node: Node) -> Parameter:
        array = self.value(node["parameter"])
        if array.dtype not in (np.float32, np.float64) or not array.flags.c_contiguous:
            raise ValueError(f"{node['id']} is not float32 or float64, in rows")
        parameter = Parameter(array.shape, trainable=bool(node["trainable"]))
        parameter.move_to(array)
        return self._keep(node, parameter)

    def _parameters(self, node: Node) -> dict[str, Parameter]:
        parameters = self._named(node["parameters"])
        if not all(type(parameter) is Parameter for parameter in parameters.values()):
            raise TypeError(f"{node['id']} has a parameter that is none")
        return parameters

    def _generator(self, node: Node) -> Any:
        state = self.value(node["random"])
        self.fill()
        kinds = {name: getattr(np.random, name) for name in BIT_GENERATORS}
        bits = named("generator", state["bit_generator"], kinds)(0)
        # NumPy takes these positions in its buffers on trust.
        if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
            raise ValueError(f"the generator {node['id']} is damaged")
        if not node["legacy"]:
            bits.state = state
            return self._keep(node, np.random.Generator(bits))
        random = np.random.RandomState(bits)
        random.set_state(state)
        return self._keep(node, random)

    def _supplied(self, node: Node) -> Any:
        name, place = node["supplied"], node["place"]
        for key in (place, name):
            if key in self._custom:
                return self._custom[key]
        return self.missing.setdefault(name, Missing(name, place.removesuffix(".class")))

    def _method(self, node: Node) -> Any:
        owner, name = self.value(node["of"]), node["method"]
        if self.missing:
            return None
        function = getattr(type(owner), name)
        if not isinstance(owner, BaseLayer) or not inspect.isfunction(function) or "__" in name[:2]:
            raise TypeError(f"{name!r} is not a method of a layer")
        return MethodType(function, owner)

    def _settings(self, node: Node) -> Any:
        return named("setting", node["settings"], SETTINGS)(**self._named(node["arguments"]))

    def _built_in_layer(self, node: Node) -> BaseLayer:
        kind = named("layer", node["layer"], LAYERS)
        self._layers += 1
        if self._layers > MOST_LAYERS:
            raise ValueError(TOO_MANY_LAYERS)
        arguments, parameters = self._named(node["arguments"]), self._parameters(node)
        found = {name: parameter.shape for name, parameter in parameters.items()}
        disagreement = f"its architecture disagrees with its tensors at {node['id']}, which has"
        largest = max(map(math.prod, found.values()), default=0)
        if kind in _FILLED_AT_ONCE and arguments[_FILLED_AT_ONCE[kind]] > largest:
            raise ValueError(f"{disagreement} {found} for {kind.__name__} with {arguments}")
        if self.missing:  # so the file is refused, once all that is missing is known
            return self._keep(node, BaseLayer())
        layer = kind(**arguments)
        for name in node.keys() & {"trainable", "lr_scale"}:
            setattr(layer, name, node[name])
        needed = {name: parameter.shape for name, parameter in layer._parameters.items()}
        if found != needed:
            raise ValueError(f"{disagreement} {found}, where {layer!r} needs {needed}")
        layer._parameters.update(parameters)
        if "stream" in node:
            layer._random = self.value(node["stream"])
        return self._keep(node, layer)

    def _object(self, node: Node) -> Any:
        """As `pickle` does it: the constructor is not called."""
        kind = self._supplied(node["object"])
        if not isinstance(kind, type | Missing):
            raise ValueError(f"{node['object']['supplied']!r} must be a class, not {kind!r}")
        missing_before = set(self.missing)
        made = self._keep(node, kind if isinstance(kind, Missing) else object.__new__(kind))
        parameters = {"_parameters": self._parameters(node)} if "parameters" in node else None
        state = (
            self._named(node["attributes"]) if "attributes" in node else self.value(node["state"])
        )
        state = state | parameters if parameters else state
        if isinstance(kind, Missing) or state is None:
            return made
        if not hasattr(kind, "__setstate__"):
            vars(made).update(state)
        elif self.missing.keys() <= missing_before:
            self.fill()
            made.__setstate__(state)
        return made
