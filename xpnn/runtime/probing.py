"""Telling whether a user's last layers give probabilities, by trying copies of them.

One batch of outputs between 0 and 1 proves nothing, since logits can lie there too. But logits
leave that range for some input or some weights, and a softmax or a sigmoid never does.
"""

from __future__ import annotations  # or they would import numpy.random

import contextlib
import copy
import math
from collections.abc import Sequence
from types import MethodType, ModuleType
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, Shape, beside, to_host
from xpnn.layers.adapter import Adapter
from xpnn.layers.base import BaseLayer, FusedLayer
from xpnn.layers.tree import holds_floats
from xpnn.parameter import Parameter

_SIZES = np.geomspace(1e-2, 1e6, 9)  # of the inputs that are tried
_ROWS, _MOST_VALUES = 64, 1 << 16
_TRIES_WITH_OTHER_WEIGHTS = 3


def could_be_probabilities(outputs: Array, name: str) -> bool:
    """From a "softmax" or a "sigmoid"."""
    if not (outputs.min() >= 0 and outputs.max() <= 1):
        return False
    return name == "sigmoid" or bool(abs(outputs.sum(axis=-1) - 1).max() < 0.01)


class Probe:
    def __init__(self, name: str, training: bool, xp: ModuleType, dtype: np.dtype) -> None:
        self._name, self._training, self._xp, self._dtype = name, training, xp, dtype
        self._random = np.random.default_rng(0)

    def source_of_probabilities(
        self, layers: Sequence[BaseLayer], shapes: list[Shape], depth: int
    ) -> tuple[Sequence[BaseLayer], Shape] | None:
        """The last layers that together make probabilities, and the shape that they take.

        There are at least `depth`, and more where those only adjust the ones that they are given.
        """
        for start in range(len(layers) - depth, -1, -1):
            first, shape = layers[start], shapes[start]
            if first.gives_probabilities or self._is_bounded(layers[start:], shape, shapes[-1]):
                return layers[start:], shape
            if not start or math.prod(shape) != math.prod(shapes[-1]) or first.named_parameters():
                break
            if not layers[start - 1].runs_in_python and layers[start - 1].named_parameters():
                break
        return None

    def _is_bounded(self, layers: Sequence[BaseLayer], shape: Shape, output: Shape) -> bool:
        has_varied = False
        for shakes in [False] + [True] * _TRIES_WITH_OTHER_WEIGHTS:
            if not len(rows := self._outputs(self._copy(list(layers), shakes, {}), shape, output)):
                continue
            if not could_be_probabilities(rows, self._name):
                return False
            if self._name == "softmax" or (rows.min() < 0.01 and rows.max() > 0.99):
                return True
            has_varied |= bool(rows.any())
        return has_varied

    def _outputs(self, layers: list[BaseLayer], shape: Shape, output: Shape) -> np.ndarray:
        """Those that are finite, a row each, for inputs of both signs and of every size."""
        half = max(len(_SIZES), min(_ROWS, _MOST_VALUES // math.prod(shape)) // 2)
        noise = (self._random.normal(size=(*shape, half)) * np.resize(_SIZES, half)).T
        noise = noise.reshape(half, *shape)
        found = [np.empty((0, output[-1]))]
        for x in (np.ones((1, *shape)), np.concatenate([noise, -noise])):
            with contextlib.suppress(Exception):  # such inputs may not be ones that it takes
                found.append(to_host(self._forward(layers, x)[0]).reshape(-1, output[-1]))
        rows = np.concatenate(found)
        return rows[np.isfinite(rows).all(axis=1)]

    def _forward(self, layers: list[BaseLayer], x: Array) -> tuple[Array, list[Adapter]]:
        x, adapters = self._xp.asarray(x, self._dtype), []
        for layer in layers:
            adapters.append(Adapter(layer, self._training, {}))
            with adapters[-1].calling(), np.errstate(all="ignore"):
                x = layer.forward(x)
        return x, adapters

    def hands_errors_on(self, layers: Sequence[BaseLayer], shape: Shape) -> bool:
        """A textbook's softmax does, since the loss has given it the gradient of its logits."""
        with contextlib.suppress(Exception):  # the real step will raise it
            x = self._random.normal(size=(2, *shape))
            output, adapters = self._forward(self._copy(list(layers), False, {}), x)
            given = self._xp.asarray(self._random.normal(size=output.shape), self._dtype)
            error = given.copy()
            for adapter in reversed(adapters):
                with adapter.calling(), np.errstate(all="ignore"):
                    error = adapter.layer.backward(error, 0.0)
            ratios = error.reshape(given.shape) / given  # it may divide by a temperature
            return bool(ratios.min() > 0 and ratios.max() < 1.001 * ratios.min())
        return False

    def does_as_its_parent(self, layer: FusedLayer, shape: Shape) -> bool:
        """Whether a subclass's `forward` gives what the built-in one does."""
        twin = self._copy(layer, False, {})
        with contextlib.suppress(Exception):  # such inputs may not be ones that it takes
            x = self._xp.asarray(self._random.normal(size=(2, *shape)), self._dtype)
            output, (adapter,) = self._forward([twin], x.copy())
            with adapter.calling():
                plain = FusedLayer.forward(twin, x)
            return output.shape == plain.shape and bool(self._xp.allclose(output, plain))
        return True

    def _copy(self, value: Any, shakes: bool, made: dict[int, Any]) -> Any:
        """Of what a call could change, and with other weights if it `shakes`.

        `deepcopy` would refuse much that a layer can hold, such as a module or an open file.
        """
        if id(value) in made:
            return made[id(value)]
        kind, twin = type(value), value
        if isinstance(value, BaseLayer):
            twin = made[id(value)] = copy.copy(value)
            shakes_own = shakes and value.is_users  # a built-in layer's numbers are settings
            for name, item in vars(value).items():
                is_shaken = shakes if name == "_parameters" or value.sublayers else shakes_own
                vars(twin)[name] = self._copy(item, is_shaken, made)
        elif kind is Parameter:
            twin = Parameter(value.shape, trainable=value.trainable)
            twin.move_to(self._copy(value.value, shakes and value.trainable, made))
        elif kind in (list, tuple):
            twin = kind(self._copy(item, shakes, made) for item in value)
        elif kind is dict:
            twin = {key: self._copy(item, shakes, made) for key, item in value.items()}
        elif kind is MethodType and isinstance(value.__self__, BaseLayer):
            twin = MethodType(value.__func__, self._copy(value.__self__, shakes, made))
        elif shakes and holds_floats(value):
            noise = self._random.normal(0, 10, np.shape(value))
            is_array = np.ndim(value) or not np.isscalar(value)
            twin = beside(np.array(noise, value.dtype), value) if is_array else kind(noise)
        elif isinstance(value, self._xp.ndarray | np.random.Generator | np.random.RandomState):
            twin = copy.deepcopy(value)
        made[id(value)] = twin
        return twin
