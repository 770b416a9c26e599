"""From class labels of any type to numbers, and back."""

from numbers import Real
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_consistent_length, column_or_1d

from xpnn.checks import not_negative
from xpnn.estimators.classical.common import on_host
from xpnn.tables.spelling import is_null


def label_array(y: Any, regressor: str = "MLPRegressor") -> np.ndarray:
    """A vector of labels, or a matrix of zeros and ones."""
    labels = y.toarray() if sparse.issparse(y) else np.asarray(on_host(y))
    if labels.dtype.kind == "U" and isinstance(y, list | tuple):
        given = np.array(y, object)
        labels = labels if all(isinstance(label, str) for label in given.flat) else given
    if labels.dtype == object and all(isinstance(v, Real | np.bool_) for v in labels.flat):
        labels = np.array(labels.tolist())
    if labels.ndim != 1 and (labels.ndim != 2 or labels.shape[1] == 1):
        labels = column_or_1d(labels, warn=True)
    if labels.dtype.kind == "c":
        raise ValueError("Complex data not supported")
    if labels.dtype.kind == "f" and not np.isfinite(labels).all():
        raise ValueError("Input y contains NaN or infinity; drop the rows that have no label")
    if labels.dtype.kind == "f" and (labels != labels.round()).any():
        raise ValueError(f"Unknown label type: continuous. For a quantity, use {regressor}")
    if labels.ndim == 2 and not ((labels == 0) | (labels == 1)).all():
        raise ValueError("a y of several columns must hold only 0 and 1, a column for each label")
    return labels


def distinct(labels: np.ndarray) -> np.ndarray:
    """The classes, in order."""
    if labels.ndim == 2:
        return np.arange(labels.shape[1])
    found = list(set(labels.tolist())) if labels.dtype == object else np.unique(labels)
    if any(map(is_null, found)):
        raise ValueError("y has missing labels; drop those rows")
    if not isinstance(found, list):
        return found
    try:
        found.sort()
    except TypeError:
        found.sort(key=repr)
    return np.fromiter(found, object)


def class_numbers(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """A column with each label's place in `classes`."""
    if labels.dtype.kind == classes.dtype.kind != "O":
        places = np.minimum(np.searchsorted(classes, labels), len(classes) - 1)
        is_known = classes[places] == labels
    else:
        known = {label: place for place, label in enumerate(classes.tolist())}
        places = np.array([known.get(label, -1) for label in labels.tolist()], int)
        is_known = places >= 0
    if not is_known.all():
        raise ValueError(
            f"y has classes not in classes_: {distinct(labels[~is_known])} is not in {classes}"
        )
    return places[:, None]


def class_weights(given: Any, classes: np.ndarray, y: np.ndarray, weights: Any) -> np.ndarray:
    """For each class, from a `class_weight`. `y` holds class numbers."""
    if isinstance(given, dict):
        labels = classes.tolist()
        # A fold of a cross-validation may lack a class, but then it names all the others.
        if (strange := set(given) - set(labels)) and set(labels) - set(given):
            raise ValueError(f"class_weight names {strange}, but the classes are {labels}")
        return np.array([not_negative("a class_weight", given.get(c, 1)) for c in labels])
    if given != "balanced":
        raise ValueError(f"class_weight must be a dict, 'balanced' or None, not {given!r}")
    totals = np.bincount(y, weights, len(classes))
    return totals.sum() / np.count_nonzero(totals) / np.where(totals > 0, totals, np.inf)


def accuracy_of(predicted: Any, y: Any, classes: np.ndarray, weights: Any) -> float:
    labels, weights = label_array(y), on_host(weights)
    if classes.dtype != object or all(isinstance(label, str) for label in classes):
        return float(accuracy_score(labels, predicted, sample_weight=weights))
    check_consistent_length(labels, predicted)  # scikit-learn's metrics refuse such labels
    return float(np.average(labels == predicted, weights=weights))
