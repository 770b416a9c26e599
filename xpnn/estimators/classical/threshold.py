"""The McCulloch-Pitts neuron."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from xpnn.backend.arrays import Array
from xpnn.checks import between
from xpnn.estimators.classical.common import arrays_on, like, on_host, read_samples, read_weights
from xpnn.stored import Stored


class McCullochPitts(Stored, BaseEstimator):
    """Fires when the weighted sum of its inputs reaches `threshold` and no inhibitory input is on.

    Nothing is learnt, so `predict` needs no `fit`. `weights` are all 1 unless given, and
    `inhibitory` lists the columns that have a veto.
    """

    def __init__(
        self,
        weights: Any = None,
        threshold: float = 1,
        *,
        inhibitory: Any = (),
        device: str = "cpu",
    ) -> None:
        self.weights = weights
        self.threshold = threshold
        self.inhibitory = inhibitory
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Only checks the settings against X."""
        self._wiring(read_samples(self, X).shape[1])
        return self

    def predict(self, X: Any) -> Array:
        """1 for each row at which the unit fires, else 0."""
        samples = read_samples(self, X, reset=False)
        weights, vetoes = self._wiring(samples.shape[1])
        with arrays_on(self.device) as xp:
            x, w = xp.asarray(samples, np.float64), xp.asarray(weights)
            rounding = len(w) * np.finfo(np.float64).eps * (abs(x) @ abs(w))  # 0.7 + 0.1 is 0.8
            fires = (x @ w + rounding >= self.threshold) & ((x != 0) @ xp.asarray(vetoes) == 0)
            return like(on_host(fires).astype(np.int64), X)

    def _wiring(self, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        between("threshold", self.threshold)
        weights = np.ones(inputs) if self.weights is None else self.weights
        columns = np.asarray(self.inhibitory)
        if columns.dtype == bool or not np.isin(columns, range(inputs)).all():
            raise ValueError(
                f"inhibitory must list column numbers from 0 to {inputs - 1}, not {self.inhibitory}"
            )
        vetoes = np.isin(range(inputs), columns).astype(np.float64)
        return read_weights("weights", weights, (inputs,), np.float64), vetoes

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
