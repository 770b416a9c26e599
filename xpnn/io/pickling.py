"""Networks and built-in layers in a pickle, as the description and tensors of a model file.

Each layer and parameter is pickled on its own, so whatever is shared stays shared, between networks
too. What a file can only name, such as a user's class, is handed on to the pickle as it is.
"""

import copyreg
from collections.abc import Callable
from typing import Any

import numpy as np

from xpnn import stored
from xpnn.backend.arrays import lies_on_gpu
from xpnn.io.container import DTYPES, Entry
from xpnn.io.decoding import Decoder, Node
from xpnn.io.encoding import Encoder, is_built_in_code
from xpnn.io.vocabulary import LAYERS, SETTINGS
from xpnn.layers.base import BaseLayer

_PLAIN = {type(None), bool, int, float, str, tuple, list, dict, *SETTINGS.values()}


class PickleEncoder(Encoder):
    def __init__(self) -> None:
        super().__init__()
        self._objects: list[Any] = []

    def form(self, description: Any) -> dict[str, Any]:
        return {"description": description, "tensors": self.tensors, "objects": self._objects}

    def value(self, value: Any, place: str) -> Any:
        is_array = type(value) is np.ndarray or lies_on_gpu(value)
        if type(value) in _PLAIN or (is_array and value.dtype in DTYPES.values()):
            return super().value(value, place)
        return self.code(value, place)

    def code(self, code: Any, place: str) -> Any:
        if is_built_in_code(code):
            return super().code(code, place)
        self._objects.append(code)
        return {"pickled": len(self._objects) - 1}

    def schedule(self, schedule: Any) -> Any:
        return self.value(schedule, "schedule")


class Arrays(dict[str, np.ndarray]):
    """In the place of a file's tensors."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        super().__init__(arrays)
        self._unclaimed = set(self)

    def claim(self, name: str) -> Entry:
        self._unclaimed.remove(name)
        return Entry(self[name].shape, self[name].dtype)

    def read_into(self, name: str, array: np.ndarray) -> None:
        array[...] = self[name]


class PickleDecoder(Decoder):
    def __init__(self, form: dict[str, Any]) -> None:
        super().__init__(Arrays(form["tensors"]), {})
        self._forms["pickled"] = lambda node: form["objects"][node["pickled"]]


def _reduce_layer(layer: BaseLayer) -> tuple[Callable[..., Any], tuple[Node]]:
    encoder = PickleEncoder()
    node = encoder.built_in_layer(layer, "layer") | {"id": "layer"}
    mode = {"training": layer.training, "is_in_network": layer._is_in_network}
    return stored.layer, ({"version": stored.VERSION, **encoder.form(node), **mode},)


def restore_layer(form: dict[str, Any]) -> BaseLayer:
    layer = PickleDecoder(form).value(form["description"])
    vars(layer).update(training=form["training"], _is_in_network=form["is_in_network"])
    return layer


for _kind in LAYERS.values():
    copyreg.pickle(_kind, _reduce_layer)
