"""The loss over all the rows and its gradient, for parameters that are given as one vector."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from xpnn.backend.devices import working_on
from xpnn.estimators.mlp.model import ScaledModel, Weights
from xpnn.estimators.mlp.objective import Rows
from xpnn.layers.dense import FCLayer
from xpnn.network import Network
from xpnn.runtime import reading
from xpnn.runtime.auto import Demand

Gradient: TypeAlias = Callable[[Weights], tuple[float, Weights]]
"""The loss at these weights, and if that is finite, its gradient by each."""

# Batches of this size stay in cache. A last, shorter one needs a recording of its own, which few
# rows would not repay.
_BATCH_ROWS, _ROWS_IN_ONE_BATCH = 256, 1024
_USUAL_PASSES = 100  # by which "auto" weighs a fit


class Packing:
    """A vector holds the matrices, then the biases."""

    def __init__(self, sizes: list[int]) -> None:
        self._shapes = list(pairwise(sizes))
        ends = [0, *accumulate([*map(math.prod, self._shapes), *sizes[1:]])]
        self._spans = [slice(*pair) for pair in pairwise(ends)]
        self.matrices = slice(ends[len(self._shapes)])

    def pack(self, weights: Weights) -> np.ndarray:
        matrices, biases = zip(*weights, strict=True)
        return np.concatenate([array.ravel() for array in matrices + biases], dtype=np.float64)

    def views(self, vector: np.ndarray) -> Weights:
        parts, count = [vector[span] for span in self._spans], len(self._shapes)
        return [(parts[i].reshape(self._shapes[i]), parts[count + i]) for i in range(count)]


def gradient_for(model: ScaledModel, rows: Rows) -> Gradient:
    if model.is_very_sparse(rows.x):
        return _of_sparse_rows(model, rows)
    whole = _Network(model.net, rows.x, rows.y)

    def gradient(weights: Weights) -> tuple[float, Weights]:
        model.set_weights(weights)
        return whole.gradients(model.dense)

    return gradient


class _Network:
    """Its rows are checked and placed once."""

    def __init__(self, net: Network, x: Any, y: np.ndarray) -> None:
        self._batch_size = len(y) if len(y) <= _ROWS_IN_ONE_BATCH else _BATCH_ROWS
        with working_on(net.device):
            feed = reading.for_loss(net._current_runner().model, net.columns.matched, x, y)
        net._calls_for(Demand(x, feed, self._batch_size, _USUAL_PASSES))
        self._runner, self._device, self._rows = net._current_runner(), net.device, len(y)
        with working_on(net.device):
            self._feed = reading.on_device(self._runner.model, feed, is_reused=True)

    @np.errstate(all="ignore")
    def gradients(self, dense: list[FCLayer], by_input: Any = None) -> tuple[float, Weights]:
        with working_on(self._device):
            loss, found = self._runner.gradients(self._feed, self._batch_size, by_input)
        for total in (*found.values(), *([] if by_input is None else [by_input])):
            total /= self._rows
        pairs = (layer._parameters.values() for layer in dense)
        return loss / self._rows, [(found[matrix], found[bias]) for matrix, bias in pairs]


def _of_sparse_rows(model: ScaledModel, rows: Rows) -> Gradient:
    """A compiled call would make them dense, so the first layer's two products are SciPy's."""
    x = model.scaled_sparse(rows.x)
    first, error = np.zeros((2, len(rows.y), model.sizes[1]), model.dtype)
    rest = _Network(model.after_first_layer(), first, rows.y)

    @np.errstate(all="ignore")
    def gradient(weights: Weights) -> tuple[float, Weights]:
        model.set_weights(weights, first=1)
        matrix, bias = (array.astype(model.dtype, copy=False) for array in weights[0])
        np.add(x @ matrix, bias, out=first)
        loss, others = rest.gradients(model.dense[1:], error)
        return loss, [(x.T @ error, error.sum(axis=0)), *others]

    return gradient
