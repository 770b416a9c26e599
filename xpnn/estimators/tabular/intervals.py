"""Conformal intervals, whose width one more member predicts from held-out errors."""

import numpy as np

from xpnn.checks import between
from xpnn.estimators.tabular import cores
from xpnn.estimators.tabular.course import Course
from xpnn.estimators.tabular.ensemble import with_mean
from xpnn.estimators.tabular.member import Member
from xpnn.estimators.tabular.objectives import SPREAD_LEVEL, pinball
from xpnn.estimators.tabular.recipes import SPREAD, SPREAD_PLAN
from xpnn.estimators.tabular.training import Assignment, Lesson, train
from xpnn.network import Network

_MOST_ROWS = 100_000
_MOST_ERRORS = 1000
_LEAST_ERROR = 1e-4  # of the target's unit; it keeps logarithms finite


def fit(course: Course, rows: np.ndarray, means: np.ndarray) -> tuple[Member, np.ndarray]:
    """The member, and sorted errors over its spreads. `means` predict the held-out `rows`."""
    lesson, random = course.lesson, course.random
    chosen = np.resize(
        random.permutation(len(rows))[:_MOST_ROWS], min(max(len(rows), 2), _MOST_ROWS)
    )
    rows, means = rows[chosen], means[chosen]
    x = with_mean(lesson.features[rows], means[:, None].astype(np.float32))
    errors, weights = np.abs(lesson.targets[rows] - means), lesson.weights[rows]
    logarithms = np.log(errors + _LEAST_ERROR)
    start = np.quantile(logarithms, [SPREAD_LEVEL])
    folds = course.folds[rows]
    is_held_out = folds == folds.min() if folds.min() < folds.max() else np.arange(len(x)) % 4 == 0
    assignment = Assignment(SPREAD, int(random.integers(2**62)), is_held_out)
    lesson = Lesson(x, lesson.layout.widened(1), logarithms, weights, pinball, start, SPREAD_PLAN)
    member = train(lesson, [assignment], course.device, lambda done: None)[0].member
    ratios = errors / np.exp(cores.predict(Network([member], device=course.device), x)[:, 0])
    count = min(len(ratios), _MOST_ERRORS)
    levels = (np.arange(count) + 0.5) / count
    weights = weights if weights.any() else None
    return member, np.quantile(ratios, levels, weights=weights, method="inverted_cdf")


def multiple(errors: np.ndarray, coverage: float) -> float:
    """Of the spread. A new error is as likely to fall in any gap between the sorted `errors`."""
    if not 0 < between("coverage", coverage) < 1:
        raise ValueError(f"coverage must be above 0 and below 1, such as 0.9, not {coverage!r}")
    return float(np.interp(coverage * (len(errors) + 1), np.arange(len(errors) + 1), [0, *errors]))
