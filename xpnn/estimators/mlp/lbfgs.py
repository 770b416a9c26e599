"""The solver "lbfgs": the loss that it descends, and scikit-learn's rules to stop."""

import math
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from xpnn.errors import DivergenceError
from xpnn.estimators.mlp.gradients import Packing, gradient_for
from xpnn.estimators.mlp.model import ScaledModel
from xpnn.estimators.mlp.objective import Rows
from xpnn.estimators.mlp.quasi_newton import Point, descend, dot
from xpnn.estimators.mlp.settings import Settings

_LEAST_GAIN = 1e7 * np.finfo(np.float64).eps  # as a share of the loss; SciPy's default


class FullBatchLoss:
    """The penalised loss and its gradient, as a function of all the parameters in one vector."""

    def __init__(self, model: ScaledModel, rows: Rows, alpha: float) -> None:
        self._model, self._packing = model, Packing(model.sizes)
        self._gradient = gradient_for(model, rows)
        self._l2 = alpha / (len(rows.y) * rows.weight_unit)
        self._offset = model.objective.offset(rows.y)
        self.calls = 0

    def read(self) -> np.ndarray:
        return self._packing.pack(self._model.weights())

    def write(self, vector: np.ndarray) -> None:
        self._model.set_weights(self._packing.views(vector))

    def penalty(self, vector: np.ndarray) -> float:
        penalised = vector[self._packing.matrices]
        return 0.5 * self._l2 * float(dot(penalised, penalised))

    def __call__(self, vector: np.ndarray) -> tuple[float, np.ndarray]:
        self.calls += 1
        loss, parts = self._gradient(self._packing.views(vector))
        if not math.isfinite(loss):  # the line search went too far
            return math.inf, np.zeros_like(vector)
        gradient = self._l2 * vector
        for (matrix, bias), (by_matrix, by_bias) in zip(
            self._packing.views(gradient), parts, strict=True
        ):
            matrix += by_matrix
            bias[...] = by_bias
        return loss + self._offset + self.penalty(vector), gradient


def _has_converged(before: float, point: Point, tol: float) -> bool:
    if before - point.value <= _LEAST_GAIN * max(abs(point.value), 1):
        return True
    return bool(point.gradient.max() <= tol and point.gradient.min() >= -tol)


def run_lbfgs(settings: Settings, model: ScaledModel, rows: Rows) -> tuple[int, float]:
    """Returns the number of iterations, and the loss."""
    function = FullBatchLoss(model, rows, settings.alpha)
    point = Point(start := function.read(), math.inf, start)
    iterations, before, trouble = 0, math.inf, ""
    try:
        point = Point(start, *function(start))
        if not math.isfinite(point.value):
            raise DivergenceError("the loss is not finite")
        points = descend(function, point)
        while not trouble and not _has_converged(before, point, settings.tol):
            if (found := next(points, None)) is None:
                trouble = "the line search found no lower loss. Raise tol"
                break
            before, point, iterations = point.value, found, iterations + 1
            if settings.verbose:
                print(f"Iteration {iterations}, loss = {point.value:.8f}")
            if iterations >= settings.max_iter:
                trouble = "it reached max_iter. Raise that, or tol"
            elif function.calls > settings.max_fun:
                trouble = "it reached max_fun. Raise that, or tol"
    finally:  # also after Ctrl-C, when the weights may be those of a trial
        function.write(point.x)
    if trouble:
        message = f"lbfgs failed to converge after {iterations} iterations: {trouble}."
        warnings.warn(message, ConvergenceWarning, stacklevel=5)
    penalty, factor = function.penalty(point.x), model.objective.reported_factor(model.sizes[-1])
    return iterations, (point.value - penalty) * factor + penalty
