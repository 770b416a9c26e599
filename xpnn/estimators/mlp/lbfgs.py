"""SciPy's L-BFGS, on gradients from the engine."""

import math
import warnings
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from xpnn.errors import DivergenceError
from xpnn.estimators.mlp.model import ScaledModel, Weights
from xpnn.estimators.mlp.objective import Rows
from xpnn.estimators.mlp.settings import Settings
from xpnn.optimizers import Optimizer, Rule
from xpnn_kernels.formulas.estimators import sum_gradients

_BATCH_ROWS = 256  # stays in cache


@dataclass
class _WholeGradient(Optimizer):
    """An epoch of this replaces each parameter by its gradient over all the rows."""

    rows: int

    @property
    def rule(self) -> Rule:
        return Rule(sum_gradients, ("total",), 3)

    def coefficients(self, lr: Any, t: np.ndarray) -> tuple[Any, ...]:
        done = (t - 1) % math.ceil(self.rows / _BATCH_ROWS) * _BATCH_ROWS
        left = self.rows - done
        return done > 0, np.minimum(left, _BATCH_ROWS) / self.rows, left <= _BATCH_ROWS


class FullBatchLoss:
    """The penalised loss and its gradient, as a function of all the parameters in one vector."""

    def __init__(self, model: ScaledModel, rows: Rows, alpha: float) -> None:
        self._model, self._rows = model, rows
        self._l2 = alpha / (len(rows.y) * rows.weight_unit)
        self._penalised = sum(layer.weights.size for layer in model.dense)
        self._optimizer = _WholeGradient(1.0, len(rows.y))
        self._offset = model.objective.offset(rows.y)
        self._sparse = model.scaled_sparse(rows.x) if model.is_very_sparse(rows.x) else None

    def read(self) -> np.ndarray:
        return _packed(self._model.weights())

    def write(self, vector: np.ndarray) -> None:
        shapes = list(pairwise(self._model.sizes))
        sizes = [*map(math.prod, shapes), *(outputs for _, outputs in shapes)]
        parts = [vector[start:stop] for start, stop in pairwise([0, *accumulate(sizes)])]
        matrices = map(np.reshape, parts, shapes)
        self._model.set_weights(list(zip(matrices, parts[len(shapes) :], strict=True)))

    def penalty(self, vector: np.ndarray) -> float:
        return 0.5 * self._l2 * float(np.square(vector[: self._penalised]).sum())

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        self.write(vector)
        loss, gradient = self._by_engine() if self._sparse is None else self._by_layer(self._sparse)
        if not math.isfinite(loss):  # the line search went too far
            return math.inf, np.zeros_like(vector)
        gradient[: self._penalised] += self._l2 * vector[: self._penalised]
        return loss + self._offset + self.penalty(vector), gradient

    def _by_engine(self) -> tuple[float, np.ndarray]:
        x, y, _ = self._rows
        try:
            history = self._model.net.fit(
                x, y, 1, _BATCH_ROWS, optimizer=self._optimizer, shuffle=False, verbose=False
            )
        except DivergenceError:
            return math.inf, np.zeros(0)
        return history.loss[0], self.read()

    @np.errstate(all="ignore")
    def _by_layer(self, x: Any) -> tuple[float, np.ndarray]:
        first, *others = self._model.dense
        output = x @ first.weights + first.bias
        for layer in self._model.later_layers:
            output = layer.forward(output)
        loss, error = self._model.objective.measure(output, self._rows.y)
        for layer in reversed(self._model.later_layers):
            error = layer.backward(error, None)
        later = [(layer.gradients["weights"], layer.gradients["bias"]) for layer in others]
        return loss, _packed([(x.T @ error, error.sum(axis=0)), *later])


def _packed(weights: Weights) -> np.ndarray:
    """The matrices, then the biases."""
    matrices, biases = zip(*weights, strict=True)
    return np.concatenate([array.ravel() for array in matrices + biases], dtype=np.float64)


def run_lbfgs(settings: Settings, model: ScaledModel, rows: Rows) -> tuple[int, float]:
    """Returns the number of iterations, and the loss."""
    function = FullBatchLoss(model, rows, settings.alpha)
    reached, iteration = function.read(), 0

    def on_iteration(intermediate_result: Any) -> None:
        nonlocal reached, iteration
        reached, iteration = intermediate_result.x.copy(), iteration + 1
        if settings.verbose:
            print(f"Iteration {iteration}, loss = {intermediate_result.fun:.8f}")

    options = {"maxfun": settings.max_fun, "maxiter": settings.max_iter, "gtol": settings.tol}
    try:
        result = minimize(
            function, reached, method="L-BFGS-B", jac=True, callback=on_iteration, options=options
        )
        reached = result.x
    finally:  # also after Ctrl-C, when the parameters may hold a gradient
        function.write(reached)
    if not math.isfinite(result.fun):
        raise DivergenceError("the loss is not finite")
    if result.status:
        warnings.warn(
            f"lbfgs failed to converge after {result.nit} iterations: {result.message}. "
            "Raise max_iter, max_fun or tol.",
            ConvergenceWarning,
            stacklevel=5,
        )
    penalty, share = function.penalty(reached), model.objective.reported_share(model.sizes[-1])
    return min(result.nit, settings.max_iter), (result.fun - penalty) * share + penalty
