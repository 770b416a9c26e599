"""The loss over all the rows and its gradient, for parameters that are given as one vector."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from xpnn.backend.devices import working_on
from xpnn.estimators.mlp.model import ScaledModel, Weights
from xpnn.estimators.mlp.objective import Rows
from xpnn.optimizers import Optimizer, Rule
from xpnn.runtime import reading
from xpnn.runtime.runner import Runner
from xpnn.runtime.state import Clock, TrainingState
from xpnn_kernels.formulas.activations import ACTIVATIONS
from xpnn_kernels.formulas.estimators import sum_gradients

Gradient: TypeAlias = Callable[[Weights], tuple[float, Weights]]
"""The loss at these weights, and if that is finite, its gradient by each."""

# Batches of this size stay in cache. A last, shorter one needs a recording of its own, which few
# rows would not repay.
_BATCH_ROWS, _ROWS_IN_ONE_BATCH = 256, 1024

# With fewer multiply-adds than this, NumPy is through a few dozen iterations before recording a
# step would pay. Each row, and each output of a layer, costs it as much as many of them.
_LITTLE_WORK, _WORK_A_ROW, _WORK_AN_OUTPUT = 3_000_000, 1000, 60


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
        return _ByArrays(model, model.scaled_sparse(rows.x), rows.y)
    work = _WORK_A_ROW + sum((m + _WORK_AN_OUTPUT) * n for m, n in pairwise(model.sizes))
    if len(rows.y) * work < _LITTLE_WORK and model.net.device == "cpu":
        return _ByArrays(model, model.scaled_dense(rows.x), rows.y)
    return _ByEngine(model, rows)


@dataclass
class _WholeGradient(Optimizer):
    """An epoch of this replaces each parameter by its gradient over all the rows."""

    rows: int
    batch_size: int

    @property
    def rule(self) -> Rule:
        return Rule(sum_gradients, ("total",), 3)

    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        left = self.rows - (t - 1) * self.batch_size
        return 1, np.minimum(left, self.batch_size) / self.rows, left <= self.batch_size


class _ByEngine:
    """The steps of `fit`, but the rows are checked and placed once, and nothing is kept to undo."""

    def __init__(self, model: ScaledModel, rows: Rows) -> None:
        self._model, self._count, net = model, len(rows.y), model.net
        self._batch_size = self._count if self._count <= _ROWS_IN_ONE_BATCH else _BATCH_ROWS
        self._state = TrainingState(0, _WholeGradient(1.0, self._count, self._batch_size))
        self._runner = Runner(net._current_runner().model, self._state, compiled=True)
        with working_on(net.device):
            self._runner.follow_optimizer()
            feed = reading.for_loss(self._runner.model, net.columns.matched, rows.x, rows.y)
            self._feed = reading.on_device(self._runner.model, feed, is_reused=True)

    @np.errstate(all="ignore")
    def __call__(self, weights: Weights) -> tuple[float, Weights]:
        self._model.set_weights(weights)
        clock = self._state.clock = Clock()
        with working_on(self._model.net.device):
            for (total,) in self._state.slots.values():
                total.fill(0)
            for piece in self._feed.pieces(self._batch_size, None):
                self._runner.train(piece, pause=lambda: self._count, on_steps=lambda count: None)
            return float(clock.loss) / self._count, self._model.weights()


class _ByArrays:
    """Backpropagation through the engine's formulas, with nothing recorded. x is already scaled."""

    def __init__(self, model: ScaledModel, x: Any, y: np.ndarray) -> None:
        self._x, self._dtype = x, model.dtype
        self._measure = model.objective.against(y, model.sizes[-1])
        self._activation = ACTIVATIONS[model.activation] if model.activation else None

    @np.errstate(all="ignore")
    def __call__(self, weights: Weights) -> tuple[float, Weights]:
        activation, x, trail = self._activation, self._x, []
        for index, pair in enumerate(weights):
            matrix, bias = (array.astype(self._dtype, copy=False) for array in pair)
            at = None
            if index and activation:
                before, x = x, activation.forward(x)
                at = x if activation.backward_reads_output else before
            trail.append((x, matrix, at))
            x = x @ matrix
            x += bias
        loss, error = self._measure(x)
        gradients: Weights = []
        for x, matrix, at in reversed(trail):
            gradients.append((x.T @ error, error.sum(axis=0)))
            if x is not self._x:
                error = error @ matrix.T
                error = activation.backward(error, at) if activation else error
        return loss, gradients[::-1]
