"""Measures of a network's predictions, beside its loss."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from xpnn.backend.arrays import Array, squeezed
from xpnn.checks import named
from xpnn.data.validation import require_between
from xpnn.losses import LEFT_OUT, require_classes

MetricFunction: TypeAlias = Callable[[Array, Array], float]
"""Takes the targets and the predictions."""


def _mismatch(metric: str, y: Array, predictions: Array) -> ValueError:
    return ValueError(
        f"{metric} cannot compare y of shape {y.shape} with predictions of {predictions.shape}"
    )


def _share(hits: Array, predictions: Array) -> float:
    """NaN if any prediction is, since a comparison or an argmax would pass it off as an answer."""
    return math.nan if np.isnan(predictions).any() else float(np.mean(hits))


def label_accuracy(y: Array, predictions: Array) -> float:
    """The share of yes-or-no outputs that are on their target's side of the middle.

    Targets are 0 and 1, or -1 and 1.
    """
    if squeezed(y.shape) != squeezed(predictions.shape):
        raise _mismatch("accuracy", y, predictions)
    require_between(y.reshape(len(y), -1), -1, 1, "a yes-or-no y must hold 0 and 1, or -1 and 1")
    middle = 0 if y.min() < 0 else 0.5
    return _share((predictions > middle) == (y.reshape(predictions.shape) > middle), predictions)


def accuracy(y: Array, predictions: Array) -> float:
    """The share of rows whose largest output is at their class. One output is a yes or no.

    The class number -100 is left out.
    """
    classes = predictions.shape[-1]
    if classes == 1:
        return label_accuracy(y, predictions)
    chosen = predictions.argmax(axis=-1)
    if squeezed(y.shape) == squeezed(predictions.shape):
        y = y.reshape(predictions.shape).argmax(axis=-1)
    elif squeezed(y.shape) != squeezed(chosen.shape):
        raise _mismatch("accuracy", y, predictions)
    require_classes(y.reshape(len(y), -1), classes, may_leave_out=True)
    y = y.reshape(chosen.shape)
    if (counts := y != LEFT_OUT).all():
        return _share(chosen == y, predictions)
    return _share((chosen == y)[counts], predictions[counts]) if counts.any() else math.nan


def r2(y: Array, predictions: Array) -> float:
    """The share of each output's variance that is explained, averaged over the outputs."""
    if squeezed(y.shape) != squeezed(predictions.shape):
        raise _mismatch("r2", y, predictions)
    targets = y.reshape(len(y), -1).astype(np.float64)
    missed = ((targets - predictions.reshape(targets.shape)) ** 2).mean(axis=0)
    varies = np.ptp(targets, axis=0) > 0
    # As in scikit-learn, a constant target scores 1 if it is hit, and else 0.
    scores = np.where(varies, 1 - missed / np.where(varies, targets.var(axis=0), 1), missed == 0)
    return math.nan if np.isnan(missed).any() else float(scores.mean())


METRICS: dict[str, MetricFunction] = {"accuracy": accuracy, "r2": r2}


def resolve_metric(metric: str | MetricFunction) -> tuple[str, MetricFunction]:
    if callable(metric):
        return getattr(metric, "__name__", repr(metric)), metric
    return metric, named("metric", metric, METRICS)
