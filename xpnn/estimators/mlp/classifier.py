"""The multi-layer perceptron for classes."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.special import expit
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from xpnn.estimators.mlp.base import BaseMLP, Data, is_stochastic
from xpnn.estimators.mlp.labels import (
    accuracy_of,
    class_numbers,
    class_weights,
    distinct,
    label_array,
)
from xpnn.estimators.mlp.model import ScaledModel
from xpnn.estimators.mlp.objective import LOGISTIC, SOFTMAX, Objective
from xpnn_kernels.formulas.activations import softmax

_LOGIT_OF_NEVER = -40


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """A drop-in for `sklearn.neural_network.MLPClassifier`, with all of its parameters.

    It also takes a DataFrame with text and missing values, and stops early by the validation loss.

    Parameters
    ----------
    scale : bool, default=True
        Scale the features inside the estimator. `coefs_` still applies to raw input.
    dropout : float, default=0.0
        The share of each hidden layer's outputs to drop in training.
    device : str, default="auto"
        As for `xpnn.Network`.
    class_weight : dict, "balanced" or None, default=None
        Multiplies `sample_weight`. A class that the dict leaves out weighs 1.
    """

    hidden_layer_sizes: Any = (100,)
    activation: str = "relu"
    _: KW_ONLY
    class_weight: Any = None

    _is_multilabel = False
    _sparse_labels = None

    @available_if(is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """Train for one epoch on these rows. The first call needs all the `classes`."""
        if classes is not None:
            classes = distinct(label_array(classes))
            if self._model is not None and classes.tolist() != self.classes_.tolist():
                raise ValueError(f"classes={classes} is not the same as before: {self.classes_}")
            self.classes_: np.ndarray = classes if self._model is None else self.classes_
        elif not hasattr(self, "classes_"):
            raise ValueError("classes must be passed on the first call to partial_fit.")
        return self._partial_fit(X, y, sample_weight)

    def _targets(self, y: Any, is_first: bool, must_match: bool) -> np.ndarray:
        labels = label_array(y)
        if is_first:
            self._is_multilabel = labels.ndim == 2
            self._sparse_labels = type(y.tocsr()) if sparse.issparse(y) else None
            if must_match:
                self.classes_ = distinct(labels)
        elif must_match and (found := distinct(labels)).tolist() != self.classes_.tolist():
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous "
                f"call to fit. Previously got {self.classes_}, `y` has {found}"
            )
        if labels.shape[1:] != ((len(self.classes_),) if self._is_multilabel else ()):
            form = "a column for each of" if self._is_multilabel else "one column, from"
            raise ValueError(f"y has shape {labels.shape}, but needs {form} {self.classes_}")
        return labels.astype(bool) if self._is_multilabel else class_numbers(labels, self.classes_)

    def _head(self, y: np.ndarray | None) -> tuple[Objective, int]:
        count = len(self.classes_)
        if self._is_multilabel:
            return LOGISTIC, count
        return (SOFTMAX, count) if count > 2 else (LOGISTIC, 1)

    def _begin(self, data: Data, random: Any, is_stream: bool) -> ScaledModel:
        model = super()._begin(data, random, is_stream)
        if len(self.classes_) == 1:  # the loss would only creep toward this answer, and never stop
            with model.editing() as weights:
                matrix, bias = weights[-1]
                matrix[...], bias[...] = 0, _LOGIT_OF_NEVER
        return model

    def _class_weights(self, data: Data, is_stream: bool) -> np.ndarray | None:
        if self.class_weight is None:
            return None
        if self._is_multilabel:
            raise ValueError("class_weight needs one label a row; use sample_weight")
        if is_stream and self.class_weight == "balanced":
            raise ValueError(
                "partial_fit cannot tell the classes' shares from one batch; for class_weight "
                "pass a dict, as from sklearn.utils.class_weight.compute_class_weight"
            )
        return class_weights(self.class_weight, self.classes_, data.y[:, 0], data.weights)

    def _strata(self, y: np.ndarray, is_whole: bool) -> np.ndarray | None:
        if self._is_multilabel:
            return None
        if len(self.classes_) <= 2 and is_whole:  # scikit-learn's refuses a class of one row
            return y.astype(bool)
        counts = np.unique(y, return_counts=True)[1]
        held = math.ceil(self.validation_fraction * len(y))
        return y[:, 0] if counts.min() >= 2 and min(held, len(y) - held) >= len(counts) else None

    def _choices(self, output: np.ndarray) -> np.ndarray:
        """Class numbers, or a flag for each label."""
        if self._is_multilabel:
            return (output > 0).astype(int)
        if output.shape[1] > 1:
            return output.argmax(axis=1)
        return (output[:, 0] > 0) * (len(self.classes_) - 1)

    def _score_outputs(self, output: np.ndarray, y: np.ndarray) -> float:
        is_right = (self._choices(output).reshape(len(y), -1) == y[:, :-1]).all(axis=1)
        return float(np.average(is_right, weights=y[:, -1].astype(np.float64)))

    def predict(self, X: Any) -> Any:
        """The likeliest class of each row, or a flag for each label."""
        choices = self._choices(self._outputs(X))
        if not self._is_multilabel:
            return self.classes_[choices]
        return choices if self._sparse_labels is None else self._sparse_labels(choices)

    def _logits(self, X: Any) -> np.ndarray:
        """A column a class. A single class is certain."""
        output = self._outputs(X)
        if output.shape[1] > 1:
            return output
        return np.hstack([-output, output]) if len(self.classes_) == 2 else output + np.inf

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`."""
        logits = self._logits(X)
        if self._is_multilabel:  # scikit-learn asks that no label be certain
            limits = np.finfo(logits.dtype)
            return np.clip(expit(logits), limits.tiny, 1 - limits.epsneg)
        return softmax(logits) if self.out_activation_ == "softmax" else expit(logits)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows that are predicted exactly."""
        return accuracy_of(self.predict(X), y, self.classes_, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
