"""Rosenblatt's perceptron."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.multiclass import check_classification_targets

from xpnn import checks
from xpnn.backend.arrays import Array, get_array_module
from xpnn.estimators.classical import common
from xpnn.stored import Stored
from xpnn_kernels.learning import rules
from xpnn_kernels.learning.run import bind

# A few rows can stall for many epochs and still be separable, so patience is also counted in steps.
_LEAST_STEPS_OF_PATIENCE = 500


@dataclass
class _Progress:
    """Whether one unit is still worth training."""

    tol: float | None
    rows: int
    patience: int
    mistakes: int = 0
    has_ended: bool = False
    _best: float = math.inf
    _waited: int = 0

    def record(self, mistakes: int) -> None:
        self.mistakes, self._waited = mistakes, self._waited + 1
        # By chance alone, a count moves by about its square root.
        if self.tol is None or self._best - mistakes > max(self.tol * self.rows, mistakes**0.5):
            self._best, self._waited = mistakes, 0
        self.has_ended = mistakes == 0 or self._waited >= self.patience


class Perceptron(ClassifierMixin, Stored, BaseEstimator):
    """After each mistake, w += eta0 · target · x, with a target of 1 or -1.

    More than two classes get a unit each. A unit stops after an epoch with no mistake. Unless `tol`
    is None, it also stops when its share of mistakes has not fallen by `tol`, and by more than
    chance, in `n_iter_no_change` epochs. `mistakes_` counts each epoch's mistakes, and `converged_`
    says whether every unit ended with none.
    """

    _checks: ClassVar[checks.Checks] = {
        "eta0": checks.positive,
        "fit_intercept": checks.switch,
        "max_iter": checks.whole_number,
        "tol": checks.unless(None, checks.not_negative),
        "n_iter_no_change": checks.whole_number,
        "shuffle": checks.switch,
    }

    def __init__(
        self,
        *,
        eta0: float = 1.0,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-3,
        n_iter_no_change: int = 5,
        shuffle: bool = True,
        random_state: Any = 0,
        device: str = "cpu",
    ) -> None:
        self.eta0 = eta0
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.shuffle = shuffle
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Learn the weights afresh, by correcting each mistake on these labelled rows."""
        checks.attributes(self, self._checks)
        X, y = common.read_samples(self, X, y)
        self._start(X, y)
        if self._train(X, y, self.max_iter) and self.tol is not None:
            warnings.warn(
                f"the perceptron was still learning after max_iter={self.max_iter} epochs",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """One more epoch. The first call needs `classes`, every label that will ever come."""
        checks.attributes(self, self._checks)
        is_first = not hasattr(self, "classes_")
        X, y = common.read_samples(self, X, y, reset=is_first)
        classes = common.on_host(classes)
        if is_first:
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
            self._start(X, classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes={classes} differs from the first call's, {self.classes_}")
        if len(unknown := np.setdiff1d(y, self.classes_)):
            raise ValueError(f"y has labels that are not among the classes: {unknown}")
        self._train(X, y, 1)
        return self

    def _start(self, X: np.ndarray, labels: Any) -> None:
        check_classification_targets(labels)
        classes = np.unique(labels)
        if len(classes) < 2:
            raise ValueError(f"a perceptron needs two classes or more, but got 1 class: {classes}")
        self.classes_ = classes
        self.coef_ = np.zeros((len(self._own_labels()), X.shape[1]), X.dtype)
        self.intercept_ = np.zeros(len(self.coef_), X.dtype)
        self.mistakes_: list[int] = []
        self._random = common.generator(self.random_state)

    def _own_labels(self) -> np.ndarray:
        return np.arange(len(self.classes_)) if len(self.classes_) > 2 else np.array([1])

    def _train(self, X: np.ndarray, y: np.ndarray, epochs: int) -> bool:
        """Returns whether any unit had yet to stop."""
        own_labels, (rows, features) = self._own_labels(), X.shape
        count = len(own_labels)
        coef = common.read_weights("coef_", self.coef_, (count, features), X.dtype)
        intercept = common.read_weights("intercept_", self.intercept_, (count,), X.dtype)
        patience = max(self.n_iter_no_change, common.epochs_for(_LEAST_STEPS_OF_PATIENCE, rows))
        progress = [_Progress(self.tol, rows, patience) for _ in own_labels]
        active, curve = list(range(count)), list[int]()
        with common.arrays_on(self.device) as xp:
            data = xp.asarray(X), xp.asarray(np.searchsorted(self.classes_, y))
            while active and len(curve) < epochs:
                weights, bias, own = (xp.asarray(a[active]) for a in (coef, intercept, own_labels))
                watched = [progress[unit] for unit in active]
                epoch = self._epochs(weights, bias, *data, own)
                while len(curve) < epochs and not any(unit.has_ended for unit in watched):
                    for unit, number in zip(watched, next(epoch), strict=True):
                        unit.record(number)
                    curve.append(sum(unit.mistakes for unit in progress))
                coef[active], intercept[active] = common.on_host(weights), common.on_host(bias)
                active = [unit for unit in active if not progress[unit].has_ended]
        common.require_no_divergence(coef, "scale X to about unit size")
        self.coef_, self.intercept_, self.n_iter_ = coef, intercept, len(curve)
        self.mistakes_ += curve
        self.converged_ = curve[-1] == 0
        return bool(active)

    def _epochs(
        self, weights: Array, bias: Array, samples: Array, labels: Array, own_labels: Array
    ) -> Iterator[list[int]]:
        """Trains for one more epoch each time, and yields each unit's mistakes."""
        mistakes = get_array_module(weights).zeros(len(weights), np.int64)
        order, draws = np.arange(len(samples)), np.empty(len(samples))
        shuffle = bind(rules.shuffle, order, draws)
        arrays = weights, bias, mistakes, samples, labels, own_labels
        calls = [
            bind(rules.perceptron, *arrays, order[part], self.eta0, self.eta0 * self.fit_intercept)
            for part in common.slices(len(order), common.steps_per_call(weights.size))
        ]
        while True:
            if self.shuffle:
                self._random.random(out=draws)
                shuffle()
            mistakes[:] = 0
            for call in calls:
                call()
            yield mistakes.tolist()

    def decision_function(self, X: Any) -> Array:
        """w · x + b: a column a class, or for two classes one number, positive for the second."""
        scores = common.read_new_samples(self, X) @ self.coef_.T + self.intercept_
        return common.like(scores[:, 0] if scores.shape[1] == 1 else scores, X)

    def predict(self, X: Any) -> Array:
        """Each row's class, by its `decision_function`."""
        scores = common.on_host(self.decision_function(X))
        chosen = scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(int)
        return common.like(self.classes_[chosen], X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        return super().score(*map(common.on_host, (X, y, sample_weight)))
