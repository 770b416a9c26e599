"""Fitting one contender on one split, and measuring it on the rows that it did not see."""

import time
from typing import Any

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score

from xpnn.bench.tables.contenders import Entry
from xpnn.bench.tables.folder import Split

COVERAGE = 0.9
_TIMED_ROWS = 200


def _of_classes(model: Any, x: Any, y: np.ndarray) -> dict[str, float]:
    classes = np.asarray(model.classes_, int)
    probabilities = np.zeros((len(y), max(y.max(), classes.max()) + 1))
    probabilities[:, classes] = model.predict_proba(x)
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    areas = [roc_auc_score(y == label, probabilities[:, label]) for label in np.unique(y)]
    return {
        "loss": log_loss(y, probabilities, labels=np.arange(probabilities.shape[1])),
        "error_rate": (probabilities.argmax(axis=1) != y).mean(),
        "auc": float(np.mean(areas)),
    }


def _of_quantities(model: Any, x: Any, y: np.ndarray) -> dict[str, float]:
    predicted = np.ravel(model.predict(x))
    errors = np.abs(predicted - y)
    scores = {"loss": np.sqrt(np.mean(errors**2)), "absolute_error": errors.mean()}
    if hasattr(model, "predict_interval"):
        low, high = model.predict_interval(x, COVERAGE).T
        is_inside = ((low <= y) & (y <= high))[np.argsort(predicted)]
        worst = min(fifth.mean() for fifth in np.array_split(is_inside, min(5, len(y))))
        scores |= {"coverage": is_inside.mean(), "worst_fifth": worst}
    return scores


def measure(entry: Entry, split: Split, is_regression: bool) -> dict[str, float]:
    model, x = entry.model, entry.frame(split.x)
    start = time.perf_counter()
    model.fit(x, split.y)
    scores = {"seconds": time.perf_counter() - start}
    score = _of_quantities if is_regression else _of_classes
    scores |= score(model, entry.frame(split.x_test), split.y_test)
    if entry.row is not None:
        answer, times = model.predict if is_regression else model.predict_proba, []
        for row in split.x.head(_TIMED_ROWS).to_dict("records"):
            start = time.perf_counter()
            answer(entry.row(row))
            times.append(time.perf_counter() - start)
        scores["row_seconds"] = float(np.median(times))
    return {name: float(value) for name, value in scores.items()}
