"""Linear regression."""

import warnings
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import assert_all_finite

from xpnn import checks
from xpnn.backend.arrays import Array, as_real_array, get_array_module
from xpnn.errors import DivergenceError
from xpnn.estimators.classical import common
from xpnn.estimators.classical.least_squares import least_squares
from xpnn.stored import Stored
from xpnn_kernels.learning import rules
from xpnn_kernels.learning.run import run_rule

_STEPS_BETWEEN_CHECKS = 250


class LinearRegression(MultiOutputMixin, RegressorMixin, Stored, BaseEstimator):
    """y = X @ coef_ + intercept_, with the least mean squared error.

    `solver="exact"` solves for it. `solver="gd"` takes up to `max_iter` full-batch gradient steps,
    until the gradient is under `tol` of its size at zero weights. A number for `learning_rate`
    takes the textbook's steps on the columns as they are; "auto" standardises them and takes a
    step that cannot diverge. Sums are in float64.
    """

    _checks: ClassVar[checks.Checks] = {
        "fit_intercept": checks.switch,
        "solver": partial(checks.named, known=dict.fromkeys(("exact", "gd"))),
        "learning_rate": checks.unless("auto", checks.positive),
        "max_iter": checks.whole_number,
        "tol": checks.unless(None, checks.not_negative),
    }

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        solver: str = "exact",
        learning_rate: float | str = "auto",
        max_iter: int = 100_000,
        tol: float | None = 1e-10,
        device: str = "cpu",
    ) -> None:
        self.fit_intercept = fit_intercept
        self.solver = solver
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.tol = tol
        self.device = device

    def fit(self, X: Any, y: Any, sample_weight: Any = None, coef_init: Any = None) -> Self:
        """Gradient descent starts from `coef_init`, shaped as `coef_`, or else from zeros."""
        checks.attributes(self, self._checks)
        X, y = common.read_samples(self, X, y, multi_output=True, y_numeric=True, order=None)
        y = as_real_array(y, "y")
        assert_all_finite(y, input_name="y")
        shares, shape = _shares(sample_weight, X), (*y.shape[1:], X.shape[1])
        start = np.zeros((y[0].size, X.shape[1]))
        if coef_init is not None:
            start[:] = common.read_weights("coef_init", coef_init, shape, np.float64)
        is_textbook = self.solver == "gd" and self.learning_rate != "auto"
        with common.arrays_on(self.device) as xp:
            shares, centres = xp.asarray(shares), self.fit_intercept and not is_textbook
            x, x_mean = _prepare(xp.asarray(X), shares, centres)
            targets, y_mean = _prepare(xp.asarray(y.reshape(len(y), -1)), shares, centres)
            if self.solver == "exact":
                noise = max(1e-11, 10 * float(np.finfo(X.dtype).eps))
                (weights, self.rank_), self.n_iter_ = least_squares(x, targets, noise), 1
            elif is_textbook and self.fit_intercept:  # the bias is the weight of a column of ones
                x = xp.concatenate([x, xp.sqrt(shares / shares.mean())[:, None]], axis=1)
                weights = self._descend(x, targets, xp.asarray(np.pad(start, ((0, 0), (0, 1)))))
                weights, y_mean = weights[:-1], weights[-1]
            else:
                weights = self._descend(x, targets, xp.asarray(start))
            common.require_no_divergence(weights, "scale X and y to about unit size")
            intercept = common.on_host(y_mean - x_mean @ weights)
            self.coef_ = common.on_host(weights).T.reshape(shape).astype(X.dtype)
        self.intercept_ = intercept.astype(X.dtype).reshape(y.shape[1:])[()]
        return self

    def _descend(self, x: Array, targets: Array, start: Array) -> Array:
        xp = get_array_module(x)
        gram, moments = x.T @ x / len(x), targets.T @ x / len(x)
        common.require_no_divergence(gram, "scale X to about unit size")
        scales = xp.ones(len(gram))
        if self.learning_rate == "auto":
            scales = xp.where(gram.diagonal() > 0, xp.sqrt(gram.diagonal()), 1)
            gram, moments = gram / scales / scales[:, None], moments / scales
        # The mean is over all the targets, as the "mse" loss's is. Past `limit`, steps diverge.
        count = len(moments)
        limit = count / (float(xp.linalg.eigvalsh(gram)[-1]) or 1)
        rate = 0.9 * limit if isinstance(self.learning_rate, str) else self.learning_rate
        if rate > limit:
            raise DivergenceError(
                f"gradient descent diverges on these data at learning_rate={rate}; use a rate "
                f"under {limit:.3g}, or 'auto', or scale X"
            )

        weights, gradients, curve = start * scales, xp.empty_like(start), list[float]()
        goals = 2 * (self.tol or 0) * xp.linalg.norm(moments, axis=1)
        length = min(common.steps_per_call(gram.size), _STEPS_BETWEEN_CHECKS)
        baseline, has_converged = (targets**2).mean(), False
        while len(curve) < self.max_iter and not has_converged:
            losses = xp.empty((count, min(length, self.max_iter - len(curve))))
            for w, gradient, loss, moment in zip(weights, gradients, losses, moments, strict=True):
                run_rule(rules.descend, w, gradient, loss, gram, moment, rate / count)
            curve += xp.maximum(baseline + losses.mean(axis=0), 0).tolist()
            if self.tol is not None:
                has_converged = bool((xp.linalg.norm(gradients, axis=1) <= goals).all())
        if self.tol is not None and not has_converged:
            warnings.warn(
                f"gradient descent had not converged after max_iter={self.max_iter} steps; "
                "raise max_iter, or use solver='exact'",
                ConvergenceWarning,
                stacklevel=3,
            )
        self.loss_curve_, self.n_iter_ = curve, len(curve)
        return (weights / scales).T

    def predict(self, X: Any) -> Array:
        """`X @ coef_.T + intercept_`."""
        return common.like(common.read_new_samples(self, X) @ self.coef_.T + self.intercept_, X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², the share of y's variance that the fit explains."""
        return super().score(*map(common.on_host, (X, y, sample_weight)))


def _shares(sample_weight: Any, X: np.ndarray) -> np.ndarray:
    weights = common.sample_weights(sample_weight, len(X))
    return np.full(len(X), 1 / len(X)) if weights is None else weights / weights.sum()


def _prepare(table: Array, shares: Array, centres: bool) -> tuple[Array, Array]:
    """A float64 copy whose plain least squares are the table's weighted ones, and its mean."""
    xp = get_array_module(table)
    # Measured from one of its own rows, a constant column centres to exactly zero.
    mean = table[shares.argmax()].astype(np.float64) * centres
    # NumPy is slow along short rows, so a narrow table is laid out by columns.
    table = xp.array(table, dtype=np.float64, order="F" if table.shape[1] < 16 else "K")
    table -= mean
    if centres:
        offset = shares @ table
        table -= offset
        mean += offset
    if shares.min() != shares.max():
        table *= xp.sqrt(shares / shares.mean())[:, None]
    return table, mean
