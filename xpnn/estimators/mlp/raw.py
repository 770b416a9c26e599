"""The model in the units of the raw data: `coefs_`, `intercepts_` and `network_`."""

from typing import Any

import numpy as np
from scipy import sparse

from xpnn.estimators.mlp.front import scaling_layer, within_range
from xpnn.estimators.mlp.model import ScaledModel, Weights, dense_layer
from xpnn.estimators.mlp.settings import ACTIVATIONS
from xpnn.layers.activation import ActivationLayer
from xpnn.layers.rescale import HoldOutputs, Rescale
from xpnn.network import Network


def _output_map(model: ScaledModel) -> tuple[Any, Any]:
    """raw output = scaled output * gain + shift"""
    if model.targets is None:
        return 1.0, 0.0
    if model.objective.out_activation == "exp":
        return 1.0, np.log(model.targets.spread)
    return model.targets.spread, model.targets.centre


def _as_float64(weights: Weights) -> Weights:
    return [(np.array(matrix, np.float64), np.array(bias, np.float64)) for matrix, bias in weights]


def _to_raw_outputs(model: ScaledModel) -> Weights:
    weights, (gain, shift) = _as_float64(model.weights()), _output_map(model)
    weights[-1] = weights[-1][0] * gain, weights[-1][1] * gain + shift
    return weights


def raw_weights(model: ScaledModel) -> Weights:
    weights = _to_raw_outputs(model)
    if model.scaling is not None:
        matrix, bias = weights[0]
        matrix /= model.scaling.spread[:, None]
        bias -= model.scaling.centre @ matrix
    return weights


def _scaled_weights(model: ScaledModel, raw: Weights) -> Weights:
    weights = _as_float64(raw)
    gain, shift = _output_map(model)
    weights[-1] = weights[-1][0] / gain, (weights[-1][1] - shift) / gain
    if model.scaling is not None:
        matrix, bias = weights[0]
        bias += model.scaling.centre @ matrix
        matrix *= model.scaling.spread[:, None]
    return weights


class RawView:
    """The lists that a user holds as `coefs_` and `intercepts_`, and may edit in any way.

    They are made on first use, so that a program that never looks does not pay for watching them.
    """

    def __init__(self) -> None:
        self.lists: dict[str, Any] = {}
        self._shown: Weights = []

    @property
    def is_complete(self) -> bool:
        return len(self.lists) == 2

    def weights(self) -> Weights:
        coefs, intercepts = self.lists["coefs_"], self.lists["intercepts_"]
        shapes = [np.shape(matrix) for matrix in coefs]
        if not (
            shapes
            and all(len(shape) == 2 for shape in shapes)
            and [shape[1:] for shape in shapes] == [np.shape(bias) for bias in intercepts]
            and [shape[1] for shape in shapes[:-1]] == [shape[0] for shape in shapes[1:]]
        ):
            raise ValueError(
                f"coefs_ of shapes {shapes} and intercepts_ of shapes "
                f"{[np.shape(bias) for bias in intercepts]} do not make a network"
            )
        return list(zip(coefs, intercepts, strict=True))

    def show(self, model: ScaledModel) -> None:
        """Bring the lists up to date: in place, as scikit-learn's training does."""
        self._shown = [
            (m.astype(model.dtype), b.astype(model.dtype)) for m, b in raw_weights(model)
        ]
        for name, arrays in zip(
            ("coefs_", "intercepts_"), zip(*self._shown, strict=True), strict=True
        ):
            held = self.lists.get(name)
            if isinstance(held, list) and all(
                isinstance(old, np.ndarray)
                and old.flags.writeable
                and (old.dtype, old.shape) == (new.dtype, new.shape)
                for old, new in zip(held, arrays, strict=True)
            ):
                for old, new in zip(held, arrays, strict=True):
                    old[...] = new
            else:
                self.lists[name] = [array.copy() for array in arrays]

    def pass_on_edits(self, model: ScaledModel) -> None:
        if not self.lists:
            return
        weights, shown = self.weights(), self._shown
        edited = [
            index >= len(shown) or not all(map(np.array_equal, pair, shown[index]))
            for index, pair in enumerate(weights)
        ]
        if len(weights) == len(shown) and not any(edited):
            return
        sizes = [len(weights[0][0]), *(len(bias) for _, bias in weights)]
        if (sizes[0], sizes[-1]) != (model.sizes[0], model.sizes[-1]):
            raise ValueError(
                f"coefs_ must map {model.sizes[0]} inputs to {model.sizes[-1]} outputs, "
                f"not {sizes[0]} to {sizes[-1]}"
            )
        scaled = _scaled_weights(model, weights)
        if sizes != model.sizes:
            model.replace_layers(scaled)
        else:  # the other layers keep the digits that folding would round away
            pairs = zip(scaled, model.weights(), edited, strict=True)
            model.set_weights([new if is_edited else old for new, old, is_edited in pairs])
        self._shown = [(np.array(matrix), np.array(bias)) for matrix, bias in weights]


def held_inputs(model: ScaledModel, x: Any) -> np.ndarray:
    """The dense matrix that `coefs_` applies to."""
    x, scaling = np.array(x.toarray() if sparse.issparse(x) else x, np.float64), model.scaling
    return x if scaling is None else scaling.centre + scaling.spread * scaling.scaled(x)


def raw_network(model: ScaledModel, names: list[str] | None, gives_logits: bool = False) -> Network:
    """A network of built-in layers that takes the raw input, and shares nothing with the model."""
    scaling = model.scaling
    front = [] if scaling is None else [scaling_layer(Rescale, scaling, model.dtype, names)]
    layers = model.stack([dense_layer(*pair) for pair in _to_raw_outputs(model)])
    last = model.objective.out_activation
    if last in ("softmax", "logistic"):
        layers += [] if gives_logits else [ActivationLayer(ACTIVATIONS.get(last) or last)]
    elif scaling is not None and (bounds := model.output_bounds) is not None:
        hold, (gain, shift) = HoldOutputs(model.sizes[0], model.sizes[-1]), _output_map(model)
        hold.limits, hold.bounds = within_range(scaling.core, model.dtype), bounds * gain + shift
        layers.append(hold)
    loss, device = model.objective.name, model.net.device
    net = Network([*front, *layers], loss, device=device, dtype=model.dtype, seed=model.seed)
    net.columns.x = names
    return net


def input_sensitivities(model: ScaledModel) -> np.ndarray:
    """For each input, the square of how far a usual change in it is passed on by the weights."""
    gains = np.ones(model.sizes[-1])
    for matrix, _ in reversed(_as_float64(model.weights())):
        gains = np.einsum("ij,ij,j->i", matrix, matrix, gains)
    if model.inputs is None or model.inputs.seen is None:
        return gains
    sketch = model.inputs.seen.sketch
    scaled = model.inputs.scaling.scaled(sketch.values, sketch.columns)
    return gains * sketch.mean((scaled - sketch.each(sketch.mean(scaled))) ** 2)
