"""From layers and what they hold to JSON and tensors. docs/saving.md lists the forms.

A value's place is the path by which it is first reached, such as "layers.0.weights". It names the
value's tensor, and is how a second use refers to it.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import numpy as np

from xpnn.backend.arrays import lies_on_gpu, to_host
from xpnn.io.container import DTYPES
from xpnn.io.scratch import without_scratch
from xpnn.io.vocabulary import (
    BIT_GENERATORS,
    LAYERS,
    PURE_FUNCTIONS,
    SETTINGS,
    Missing,
)
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.base import BaseLayer, argument_names
from xpnn.parameter import Parameter, lender_of
from xpnn.runtime.state import USERS_SCHEDULE, is_users_schedule
from xpnn.stored import Stored

_FUNCTION_NAMES = {id(function): name for name, function in PURE_FUNCTIONS.items()}
_PARAMETER = ":parameter"  # leaves the plain place to its tensor


def _is_code(value: Any) -> bool:
    """Another network, such as a teacher, counts: it has its own file."""
    if isinstance(value, Stored) and callable(value):
        return True
    kinds = type | functools.partial | np.ufunc | np.vectorize | Missing
    return isinstance(value, kinds) or inspect.isroutine(value) or inspect.ismodule(value)


def is_built_in_code(value: Any) -> bool:
    """Whether a file can name it without the caller's help."""
    return id(value) in _FUNCTION_NAMES or isinstance(value, Missing)


def _is_plain_object(value: Any) -> bool:
    """Whether its attributes are all there is to it."""
    kind: Any = type(value)
    return (
        hasattr(value, "__dict__")
        and kind.__new__ is object.__new__
        and (kind.__reduce__, kind.__reduce_ex__) == (object.__reduce__, object.__reduce_ex__)
    )


def _refusal(what: str, place: str) -> TypeError:
    return TypeError(
        f"cannot save {place}: a model file cannot hold {what}. Keep it as arrays, numbers, "
        "strings, lists or dicts, or give its owner __getstate__ and __setstate__"
    )


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, np.ndarray] = {}
        self._seen: dict[
            int, tuple[str, Any]
        ] = {}  # the value is held so that its id stays its own
        self._places: set[str] = set()
        self._code: dict[int, tuple[dict[str, str], Any]] = {}
        self._code_names: set[str] = set()
        self._unfinished: set[int] = set()

    def value(self, value: Any, place: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is tuple:
            return {"tuple": self._items(value, place)}
        if isinstance(value, np.str_):
            return str(value)
        if isinstance(value, np.generic):
            return {"scalar": self.value(np.asarray(value), place)}
        is_number_type = kind is type and issubclass(value, np.number | np.bool_)
        if (isinstance(value, np.dtype) or is_number_type) and np.dtype(value) in DTYPES.values():
            return {"number_type" if is_number_type else "dtype": np.dtype(value).name}
        if SETTINGS.get(kind.__name__) is kind:
            return self._settings(value, place)
        if inspect.ismethod(value) and isinstance(value.__self__, BaseLayer):
            return {"method": value.__name__, "of": self.value(value.__self__, f"{place}.self")}
        if _is_code(value):
            return self.code(value, place)
        if kind is np.ndarray:
            value = lender_of(value)
        describe = self._describer(value, place)
        return self._once(value, place + _PARAMETER if kind is Parameter else place, describe)

    def _describer(self, value: Any, place: str) -> Callable[[Any, str], dict[str, Any]]:
        kind = type(value)
        if kind in (np.ndarray, np.memmap) or lies_on_gpu(value):
            return self._array
        if kind in (list, set, dict):
            return self._collection
        if kind is Parameter:
            return self._parameter
        if kind in (np.random.Generator, np.random.RandomState):
            return self._generator
        if LAYERS.get(kind.__name__) is kind:
            return self.built_in_layer
        if _is_plain_object(value):
            return self._object
        raise _refusal(f"a {kind.__module__}.{kind.__qualname__}", place)

    def _once(self, value: Any, place: str, describe: Callable[[Any, str], dict[str, Any]]) -> Any:
        if id(value) in self._unfinished:
            raise ValueError(f"cannot save {place}: a built-in layer holds itself")
        if id(value) in self._seen:
            return {"same": self._seen[id(value)][0]}
        while place in self._places:
            place += "_"
        self._places.add(place)
        self._seen[id(value)] = place, value
        return describe(value, place) | {"id": place}

    def _items(self, items: Iterable[Any], place: str) -> list[Any]:
        return [self.value(item, f"{place}.{index}") for index, item in enumerate(items)]

    def _named(self, items: dict[str, Any], place: str) -> dict[str, Any]:
        return {name: self.value(item, f"{place}.{name}") for name, item in items.items()}

    def _collection(self, value: Any, place: str) -> dict[str, Any]:
        if type(value) is not dict:
            return {type(value).__name__: self._items(value, place)}
        pairs = value.items()
        return {"dict": [[self.value(k, place), self.value(v, f"{place}.{k}")] for k, v in pairs]}

    def _array(self, array: Any, place: str) -> dict[str, Any]:
        dtype = array.dtype.newbyteorder("=")
        if dtype not in DTYPES.values():
            raise _refusal(f"an array of {array.dtype}", place)
        self.tensors[place] = np.asarray(to_host(array), dtype, order="C")
        # The order decides how BLAS rounds.
        return {"array": "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"}

    def _parameter(self, parameter: Parameter, place: str) -> dict[str, Any]:
        array = self.value(parameter.value, place.removesuffix(_PARAMETER))
        return {"parameter": array, "trainable": parameter.trainable}

    def _generator(self, random: Any, place: str) -> dict[str, Any]:
        is_legacy = type(random) is np.random.RandomState
        state = random.get_state(legacy=False) if is_legacy else random.bit_generator.state
        if state["bit_generator"] not in BIT_GENERATORS:
            raise _refusal(f"a generator of the kind {state['bit_generator']}", place)
        return {"random": self.value(state, f"{place}.state"), "legacy": is_legacy}

    def code(self, code: Any, place: str) -> dict[str, str]:
        """Only its name is kept. Where that would be ambiguous, its place serves as its name."""
        if id(code) in _FUNCTION_NAMES:
            return {"function": _FUNCTION_NAMES[id(code)]}
        if id(code) not in self._code:
            name = getattr(code, "__name__", "")
            name = name if name.isidentifier() and name not in self._code_names else place
            self._code_names.add(name)
            self._code[id(code)] = {"supplied": name, "place": place}, code
        return self._code[id(code)][0]

    def schedule(self, schedule: Any) -> Any:
        """The one that the last steps followed."""
        return self.value(USERS_SCHEDULE if is_users_schedule(schedule) else schedule, "schedule")

    def _settings(self, settings: Any, place: str) -> dict[str, Any]:
        arguments = {}
        for name in (field.name for field in fields(settings)):
            value = getattr(settings, name)
            is_users = is_users_schedule(value)
            arguments[name] = (
                self.code(value, name) if is_users else self.value(value, f"{place}.{name}")
            )
        return {"settings": type(settings).__name__, "arguments": arguments}

    def built_in_layer(self, layer: BaseLayer, place: str) -> dict[str, Any]:
        self._unfinished.add(id(layer))
        arguments: dict[str, Any] = {}
        if isinstance(layer, ActivationLayer) and layer.name is None:
            functions = {"activation": layer.activation, "activation_deriv": layer.activation_deriv}
            arguments = {
                name: None if function is None else self.code(function, f"{place}.{name}")
                for name, function in functions.items()
            }
        else:
            names = argument_names(type(layer))
            for name, setting in zip(names, layer.fixed_settings(), strict=False):
                encode = self._items if isinstance(setting, list | tuple) else self.value
                plain = setting.item() if isinstance(setting, np.generic) else setting
                arguments[name] = encode(plain, f"{place}.{name}")  # type: ignore[arg-type]
        self._unfinished.remove(id(layer))
        node: dict[str, Any] = {"layer": type(layer).__name__, "arguments": arguments}
        node["parameters"] = self._named(layer._parameters, place)
        if not layer.trainable:
            node["trainable"] = False
        if layer.lr_scale != 1:
            node["lr_scale"] = float(layer.lr_scale)
        if "_random" in vars(layer):  # of a layer that a user's layer calls
            node["stream"] = self.value(vars(layer)["_random"], f"{place}.stream")
        return node

    def _object(self, value: Any, place: str) -> dict[str, Any]:
        node: dict[str, Any] = {"object": self.code(type(value), f"{place}.class")}
        state = value.__getstate__()
        if type(state) is not dict and state is not None and not hasattr(value, "__setstate__"):
            raise _refusal(f"the __slots__ of {type(value).__name__}", place)
        if isinstance(value, BaseLayer) and type(state) is dict:
            state = without_scratch(value, state)
            if "_parameters" in state:
                node["parameters"] = self._named(state.pop("_parameters"), place)
                if value._parameters:
                    state.pop("gradients", None)
        if type(state) is dict and all(type(name) is str for name in state):
            return node | {"attributes": self._named(state, place)}
        return node | {"state": self.value(state, f"{place}.state")}
