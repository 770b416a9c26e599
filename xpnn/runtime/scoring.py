"""The loss of a few rows at a time, where Python's overhead is most of the cost."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from xpnn.data.samples import Samples
from xpnn.layers.base import BaseLayer
from xpnn.runtime.runner import Runner
from xpnn.runtime.serving import Lanes
from xpnn.runtime.step import Layout, Step

_MOST_BYTES = 1 << 16  # of x; copying more would cost what the checks do


class _Lane:
    """The general path's step, bound for good to arrays of its own."""

    def __init__(self, runner: Runner, x: np.ndarray, y: np.ndarray) -> None:
        self._model, self._rows = runner.model, len(x)
        self._x, self._y = np.zeros(x.shape, x.dtype), np.zeros(y.shape, y.dtype)
        x_rows, y_rows = (array.reshape(len(x), -1) for array in (self._x, self._y))
        self._samples = Samples(x_rows, x.shape[1:], y_rows, y.shape[1:], is_unchecked=True)
        self._output_shape = runner.model.shapes(x.shape[1:])[-1]
        self._padded = runner.padded(len(x), x.shape[1:])
        self._step = Step(runner.model, Layout.of(self._samples, self._padded), {}, compiled=True)
        self._step.indices[0, : len(x), 0] = np.arange(len(x))
        self._step.bind(self._samples)

    def loss(self, x: np.ndarray, y: np.ndarray) -> float:
        """NaN if anything is amiss."""
        samples, step = self._samples, self._step
        self._x[...], self._y[...] = x, y
        assert self._model.loss is not None
        try:
            self._model.loss.check_targets(samples.y, samples.y_shape, self._output_shape)
        except ValueError:
            return math.nan
        if step.plan.can_use_threads:  # whose limit may have changed
            step.bind(samples)
        step.run(1)
        if np.count_nonzero(step.faults[0]):
            return math.nan
        return self._padded * step.loss(1, self._rows) / self._rows


class Scorer:
    """Answers shapes of x and y that it has seen before, as `Server` does for predictions."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._lanes: Lanes[_Lane] = Lanes()

    def answer(self, x: Any, y: Any, layers: list[BaseLayer], loss: object) -> float | None:
        """None for anything unusual, which the general path then deals with."""
        model, key = self.runner.model, _key(x, y)
        if loss is not model.loss or not model.is_untouched(layers):
            return None
        lane = self._lanes.pop(key, None)
        if lane is None:
            return None
        result = lane.loss(x, y)
        self._lanes[key] = lane
        return result if math.isfinite(result) else None

    def learn(self, x: Any, y: Any) -> None:
        """Note a loss that the general path measured."""
        key = _key(x, y)
        if (
            key is None
            or not (x.dtype in (np.float32, np.float64) and y.dtype.kind in "biuf")
            or x.nbytes > _MOST_BYTES
            or self.runner.padded(len(x), x.shape[1:]) < len(x)
        ):
            return
        self._lanes.count(key, lambda: _Lane(self.runner, x, y))


def _key(x: Any, y: Any) -> Hashable:
    return (x.shape, x.dtype, y.shape, y.dtype) if type(x) is type(y) is np.ndarray else None
