"""The multi-layer perceptron for quantities."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_array, column_or_1d

from xpnn.checks import named
from xpnn.estimators.classical.common import on_host, require_no_times
from xpnn.estimators.mlp.base import BaseMLP, Data, is_stochastic
from xpnn.estimators.mlp.objective import REGRESSION, Objective
from xpnn.estimators.mlp.scalers import TargetScaler


@dataclass(eq=False, repr=False)
class _LossFirst:
    """A dataclass takes its bases' fields first, and scikit-learn's regressor starts with this."""

    loss: str = "squared_error"


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP, _LossFirst):
    """A drop-in for `sklearn.neural_network.MLPRegressor`, with all of its parameters.

    It also takes a DataFrame with text and missing values, and stops early by the validation loss.

    Parameters
    ----------
    loss : {"squared_error", "absolute_error", "huber", "poisson"}, default="squared_error"
        Huber's loss turns from squared to absolute at an error of 1, in scaled units.
    scale : bool, default=True
        Scale the features and targets inside the estimator. `coefs_` still applies to raw input.
    dropout : float, default=0.0
        The share of each hidden layer's outputs to drop in training.
    device : str, default="auto"
        As for `xpnn.Network`.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train for one epoch on these rows."""
        return self._partial_fit(X, y, sample_weight)

    def _targets(self, y: Any, is_first: bool, must_match: bool) -> np.ndarray:
        is_plain = type(y) is np.ndarray and y.dtype.kind == "f" and y.ndim == 1
        if not is_plain or not np.isfinite(y).all():
            require_no_times(y)
            y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y", estimator=self)
        if y.shape[1:] == (1,):
            y = column_or_1d(y, warn=True)
        if self.loss == "poisson" and (y < 0).any():
            raise ValueError(f"loss='poisson' needs y of at least 0, but it holds {y.min()}")
        return (y[:, None] if y.ndim == 1 else y).astype(np.float64, copy=False)

    def _head(self, y: np.ndarray | None) -> tuple[Objective, int]:
        return named("loss", self.loss, REGRESSION), 0 if y is None else y.shape[1]

    def _target_scaler(self, data: Data, objective: Objective) -> TargetScaler:
        return TargetScaler.first(data.y, data.weights, objective.name)

    def _linked(self, output: np.ndarray) -> np.ndarray:
        return np.exp(output) if self.out_activation_ == "exp" else output

    def _score_outputs(self, output: np.ndarray, y: np.ndarray) -> float:
        """R² is the same in scaled units as in raw ones."""
        with np.errstate(all="ignore"):
            return float(r2_score(y[:, :-1], self._linked(output), sample_weight=y[:, -1]))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions."""
        return super().score(X, on_host(y), on_host(sample_weight))

    def predict(self, X: Any) -> np.ndarray:
        """A number for each row, or a row of them if y had several columns."""
        output = self._linked(self._outputs(X))
        assert self._model is not None
        if (scaling := self._model.targets) is not None:
            output = (output * scaling.spread + scaling.centre).astype(output.dtype, copy=False)
        return output[:, 0] if output.shape[1] == 1 else output
