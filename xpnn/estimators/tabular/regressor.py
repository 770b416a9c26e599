"""An ensemble for quantities."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils.validation import check_array, column_or_1d

from xpnn.estimators.classical.common import on_host, require_no_times
from xpnn.estimators.tabular import intervals
from xpnn.estimators.tabular.base import BaseTabular
from xpnn.estimators.tabular.blending import blend
from xpnn.estimators.tabular.ensemble import Quantity, means_of
from xpnn.estimators.tabular.objectives import poisson_deviance, squared_error
from xpnn.estimators.tabular.rows import Rows
from xpnn.estimators.tabular.splitting import Split, Task
from xpnn.estimators.tabular.stopping import Slack
from xpnn.estimators.tabular.training import Trained

_SLACK = Slack(share=0.04)
_SKEWED = 1.0
_LEAST_VARIATION = 0.25  # the deviation over the mean; with less, a logarithm is nearly a line


@dataclass(eq=False, repr=False)
class TabularRegressor(RegressorMixin, BaseTabular):
    """Predicts a quantity from a raw table, with intervals and no tuning.

    It is an ensemble of small networks. Columns may hold numbers, text, dates and gaps. They are
    matched by name at prediction, where a dict is one row.

    Parameters
    ----------
    effort : "fast", "default" or "best"
        More effort trains more members, for longer.
    categorical_features : names, places or a mask of columns, default=None
        Columns whose numbers are codes. Text and categorical dtypes need not be named.
    random_state : int, RandomState or None, default=None
        With an int, the model is the same at any thread count.
    device : str, default="auto"
        As for `xpnn.Network`.
    verbose : bool, default=True
        Show a progress bar for a long fit, in a terminal or a notebook.

    Attributes
    ----------
    feature_importances_ : for each column of X, its share of the effect on the prediction.
    """

    def _targets(self, y: Any, is_first: bool) -> np.ndarray:
        require_no_times(y := on_host(y))
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return column_or_1d(y, warn=True)

    def _task(self, training: Rows, y: np.ndarray) -> Task:
        """The members see `(y - offset) / unit`."""
        shares = training.weights / training.weights.sum()
        least, most = float(training.y.min()), float(training.y.max())
        mean, reach = min(max(float((training.y * shares).sum()), least), most), most - least or 1
        deviation = reach * float(np.sqrt((((training.y - mean) / reach) ** 2 * shares).sum()))
        standard = (training.y - mean) / (deviation or 1)
        is_skewed = (standard**3 * shares).sum() > _SKEWED and deviation > _LEAST_VARIATION * mean
        is_logarithm = is_skewed and y.min() >= 0
        self._offset, self._unit = (0.0, mean) if is_logarithm else (mean, deviation or 1.0)
        self._bounds, self._has_negatives = (least, most), bool(y.min() < 0)
        objective = poisson_deviance if is_logarithm else squared_error
        signals = np.clip(standard, -4, 4)[:, None]
        return Task(
            (y - self._offset) / self._unit,
            objective,
            np.zeros(1),
            signals,
            _SLACK,
            len(training.y),
        )

    def _combined(self, trained: list[Trained], split: Split) -> Quantity:
        is_logarithm = split.data.objective is poisson_deviance
        low, high = ((bound - self._offset) / self._unit for bound in self._bounds)
        link = partial(means_of, is_logarithm=is_logarithm, bounds=(low, high))
        found = blend(trained, split.data, link, lambda y, mean, _: (mean[:, 0] - y) ** 2)
        means = found.predictions[:, 0]
        spreaders, self._trend, self._errors = intervals.fit(split, found.rows, means)
        members = [each.member for each in trained]
        return Quantity(members, found.shares, is_logarithm, (low, high), spreaders)

    def _answers(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, :1]

    def _means(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, 0].astype(float) * self._unit + self._offset

    def predict(self, X: Any) -> np.ndarray:
        """The expected target of each row, which is within the range that training saw."""
        return self._means(self._outputs(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions."""
        return super().score(X, on_host(y), on_host(sample_weight))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Two columns, low and high, between which that share of new rows' targets lie.

        They are calibrated on held-out rows, and are further apart where errors there were larger.
        """
        outputs = self._outputs(X)
        spread = outputs[:, 1] * np.interp(outputs[:, 0], *self._trend) * self._unit
        reach = intervals.multiple(self._errors, coverage) * spread
        ends = self._means(outputs)[:, None] + reach[:, None] * [-1, 1]
        return ends if self._has_negatives else np.maximum(ends, 0)
