"""An ensemble for classes."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from xpnn.activations import softmax
from xpnn.estimators.mlp.labels import (
    accuracy_of,
    class_numbers,
    class_weights,
    distinct,
    label_array,
)
from xpnn.estimators.tabular.base import BaseTabular
from xpnn.estimators.tabular.blending import blend
from xpnn.estimators.tabular.ensemble import Probabilities, sharpened
from xpnn.estimators.tabular.objectives import cross_entropy
from xpnn.estimators.tabular.rows import Rows
from xpnn.estimators.tabular.splitting import Split, Task
from xpnn.estimators.tabular.stopping import Slack
from xpnn.estimators.tabular.training import Trained

_SLACK = Slack(total=2.0)
_MOST_SIGNALS = 6
_FEWEST_ROWS_TO_HOLD_OUT = 3  # of a class


@dataclass(eq=False, repr=False)
class TabularClassifier(ClassifierMixin, BaseTabular):
    """Predicts a class from a raw table, with calibrated probabilities and no tuning.

    It is an ensemble of small networks. Columns may hold numbers, text, dates and gaps. They are
    matched by name at prediction, where a dict is one row.

    Parameters
    ----------
    effort : "fast", "default" or "best"
        More effort trains more members, for longer.
    categorical_features : names, places or a mask of columns, default=None
        Columns whose numbers are codes. Text and categorical dtypes need not be named.
    class_weight : dict, "balanced" or None, default=None
        Multiplies `sample_weight`. The probabilities are then those of the weighted rows.
    random_state : int, RandomState or None, default=None
        With an int, the model is the same at any thread count.
    device : str, default="auto"
        As for `xpnn.Network`.
    verbose : bool, default=True
        Show a progress bar for a long fit, in a terminal or a notebook.

    Attributes
    ----------
    classes_ : the labels, in the order of `predict_proba`'s columns.
    feature_importances_ : for each column of X, its share of the effect on the probabilities.
    """

    _: KW_ONLY
    class_weight: Any = None

    def _targets(self, y: Any, is_first: bool) -> np.ndarray:
        labels = label_array(y, "TabularRegressor")
        if labels.ndim != 1:
            raise ValueError(f"y has shape {labels.shape}, but must have one label a row")
        if is_first:
            self.classes_: np.ndarray = distinct(labels)
        return class_numbers(labels, self.classes_)[:, 0]

    def _weights(self, rows: Rows, training: Rows) -> np.ndarray:
        if self.class_weight is None:
            return rows.weights
        of_classes = class_weights(self.class_weight, self.classes_, training.y, training.weights)
        return rows.weights * of_classes[rows.y]

    def _task(self, training: Rows, y: np.ndarray) -> Task:
        count = len(self.classes_)
        shares = np.bincount(training.y, training.weights, count) / training.weights.sum()
        shares = np.clip(shares, 1e-12, 1 - 1e-12)
        told = np.argsort(-shares, kind="stable")[: min(max(count - 1, 1), _MOST_SIGNALS)]
        share = shares[told]
        signals = ((training.y[:, None] == told) - share) / np.sqrt(share * (1 - share))
        counts = np.bincount(training.y)
        evidence = min(counts.sum(), 4 * (counts.sum() - counts.max()))
        is_rare = counts < _FEWEST_ROWS_TO_HOLD_OUT
        return Task(
            y, cross_entropy, np.log(shares), signals, _SLACK, evidence, is_rare[training.y]
        )

    def _combined(self, trained: list[Trained], split: Split) -> Probabilities:
        def loss(y: np.ndarray, mean: np.ndarray, sharpness: float) -> np.ndarray:
            return -np.log(sharpened(mean, sharpness)[np.arange(len(y)), y])

        found = blend(trained, split.data, softmax, loss)
        return Probabilities([each.member for each in trained], found.shares, found.sharpness)

    def _answers(self, outputs: np.ndarray) -> np.ndarray:
        return outputs

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, with a row for each row of X."""
        probabilities = self._outputs(X).astype(float)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        choices = self._outputs(X).argmax(axis=1)
        return self.classes_[choices]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose class is predicted."""
        return accuracy_of(self.predict(X), y, self.classes_, sample_weight)
