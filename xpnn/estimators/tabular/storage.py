"""A fitted Tabular estimator's internals as plain data, and back."""

import json
import math
from typing import Any

import numpy as np

from xpnn.backend.devices import is_usable
from xpnn.estimators.tabular.cells import Scaling
from xpnn.estimators.tabular.ensemble import Inputs, Probabilities, Quantity
from xpnn.estimators.tabular.features import Features
from xpnn.estimators.tabular.member import Lines, Member, Vectors
from xpnn.estimators.tabular.statistics import Statistics
from xpnn.io.decoding import Decoder, Node, by_name
from xpnn.io.encoding import Encoder
from xpnn.io.pickling import Arrays
from xpnn.layers.base import BaseLayer
from xpnn.layers.tree import members, reachable
from xpnn.network import Network
from xpnn.tables.coding import Coder

Form = dict[str, Any]

INTERNALS = "_coder", "_scaling", "_network"

_LAYERS = by_name((Features, Statistics, Inputs, Probabilities, Quantity, Member, Lines, Vectors))
"""All that a file can name. Their names and attributes are part of the format."""


def describe(attributes: Form) -> Form:
    if "_network" not in attributes:
        return {"layers": None}
    coder, scaling, network = (attributes[name] for name in INTERNALS)
    encoder = Encoder()
    layers = [encoder.value(layer, str(index)) for index, layer in enumerate(network.layers)]
    return {
        "coder": coder.describe(),
        "scaling": scaling._asdict(),
        "layers": json.dumps(layers, separators=(",", ":")),
        "arrays": encoder.tensors,
    }


class _TreeDecoder(Decoder):
    """No layer is shared here, and sharing would let a small file ask for endless work."""

    def value(self, node: Node) -> Any:
        value = super().value(node)
        is_again = type(node) is dict and "same" in node
        if is_again and isinstance(value, BaseLayer | list | dict):
            raise ValueError(f"its ensemble has two uses for {node['same']!r}")
        return value


def restore(form: Form, device: str) -> Form:
    """The attributes that it had. A GPU that this machine lacks gives way to the CPU."""
    if form["layers"] is None:
        return {}
    decoder = _TreeDecoder(Arrays(form["arrays"]), _LAYERS)
    layers = decoder.value(json.loads(form["layers"]))
    if decoder.missing:
        raise ValueError(f"its ensemble has the unknown layer {min(decoder.missing)!r}")
    decoder.fill()
    _require_small_numbers(layers, sum(array.size for array in form["arrays"].values()))
    network = Network(layers, device=device if device == "auto" or is_usable(device) else "cpu")
    network._start_afresh(was_loaded=True)  # so that its first answer waits for no compiler
    values = Coder.from_description(form["coder"]), Scaling(**form["scaling"]), network
    return dict(zip(INTERNALS, values, strict=True))


def _require_small_numbers(layers: list[BaseLayer], elements: int) -> None:
    """A layer's whole numbers are sizes, and none can pass that of all its arrays together."""
    for layer in reachable(layers):
        for name, value in vars(layer).items():
            if any(
                isinstance(n, int | np.integer) and abs(int(n)) > elements for n in members(value)
            ):
                raise ValueError(f"the {name} of its {type(layer).__name__} is too large")


def require_sound(model: Any) -> None:
    """The layers are traced, with checks on every shape and index, so one row tries them all."""
    coder, columns = model._coder, model._coder.places.shape
    if (model.n_features_in_, *map(np.shape, model._scaling)) != (coder.width, columns, columns):
        raise ValueError("its scaling disagrees with the table's columns")
    try:
        outputs = model._network.predict(model._scaling.cells(np.zeros((1, *columns))))
    except Exception as error:
        raise ValueError(
            f"its ensemble fails on a row ({type(error).__name__}: {error})"
        ) from error
    if hasattr(model, "predict_proba"):
        is_sound = outputs.shape == (1, *model.classes_.shape)
    else:
        numbers = model._offset, model._unit, *model._bounds, *model._errors[:1]
        is_sound = outputs.shape == (1, 2) and not any(map(math.isnan, numbers))
        is_sound &= np.ndim(model._trend) == len(model._trend) == 2
        is_sound &= isinstance(model._has_negatives, bool)
    if not is_sound:
        raise ValueError("its ensemble disagrees with its targets")
