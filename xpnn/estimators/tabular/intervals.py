"""Conformal intervals, whose width two more members predict from held-out errors."""

from typing import Any

import numpy as np

from xpnn.checks import between
from xpnn.estimators.tabular.ensemble import with_mean
from xpnn.estimators.tabular.folds import deal
from xpnn.estimators.tabular.member import Member
from xpnn.estimators.tabular.objectives import SPREAD_LEVEL, pinball
from xpnn.estimators.tabular.recipes import SPREAD, SPREAD_PLAN
from xpnn.estimators.tabular.splitting import Split
from xpnn.estimators.tabular.training import Job, TrainingSet, train

_MOST_ROWS = 100_000
_MOST_ERRORS = 1000
_PARTS, _ROWS_OF_DOUBT, _USUAL_COVERAGE = 5, 60, 0.9
_LEAST_ERROR = 1e-4  # of the target's unit; it keeps logarithms finite


def fit(split: Split, rows: np.ndarray, means: np.ndarray) -> tuple[list[Member], Any, np.ndarray]:
    """The members, a trend that multiplies their spread, and sorted errors over that product.

    `means` predict the held-out `rows`. Each member learns from half of those, and is calibrated
    on the rest, whose errors it cannot know.
    """
    data, random = split.data, split.random
    chosen = random.permutation(len(rows))[:_MOST_ROWS] if len(rows) > 1 else np.zeros(2, int)
    rows, means = rows[chosen], means[chosen]
    x = with_mean(data.features[rows], means[:, None].astype(np.float32))
    errors, weights = np.abs(data.targets[rows] - means), data.weights[rows]
    logarithms = np.log(errors + _LEAST_ERROR)
    groups = None if split.groups is None else np.unique_inverse(split.groups[rows])[1]
    halves = deal(means, groups if groups is not None and groups.any() else None, 2, random)
    jobs = [Job(SPREAD, int(random.integers(2**62)), halves == h) for h in range(2)]
    start = np.quantile(logarithms, [SPREAD_LEVEL])
    data = TrainingSet(x, data.layout.widened(1), logarithms, weights, pinball, start, SPREAD_PLAN)
    trained = train(data, jobs, split.device, lambda done: None)
    ratios = np.concatenate([errors[t.held_out] / np.exp(t.outputs[:, 0]) for t in trained])
    order = np.concatenate([each.held_out for each in trained])
    trend = _trend(means[order], ratios, weights[order])
    count = min(len(ratios), _MOST_ERRORS)
    levels = (np.arange(count) + 0.5) / count
    errors = _quantiles(ratios / np.interp(means[order], *trend), levels, weights[order])
    return [each.member for each in trained], trend, errors


def _quantiles(values: np.ndarray, levels: Any, weights: np.ndarray) -> np.ndarray:
    return np.quantile(values, levels, weights=weights + 1e-12, method="inverted_cdf")


def _trend(means: np.ndarray, ratios: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A row of predicted values, and one of factors that even out the coverage along them."""
    usual, points = _quantiles(ratios, _USUAL_COVERAGE, weights) + _LEAST_ERROR, []
    for part in np.array_split(np.argsort(means), min(_PARTS, len(means))):
        own = _quantiles(ratios[part], _USUAL_COVERAGE, weights[part]) + _LEAST_ERROR
        trust = len(part) / (len(part) + _ROWS_OF_DOUBT)
        points.append((np.median(means[part]), (own / usual) ** trust))
    return np.array(points).T


def multiple(errors: np.ndarray, coverage: float) -> float:
    """Of the spread. A new error is as likely to fall in any gap between the sorted `errors`."""
    if not 0 < between("coverage", coverage) < 1:
        raise ValueError(f"coverage must be above 0 and below 1, such as 0.9, not {coverage!r}")
    return float(np.interp(coverage * (len(errors) + 1), np.arange(len(errors) + 1), [0, *errors]))
