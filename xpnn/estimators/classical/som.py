"""Kohonen's self-organising map."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from xpnn import checks
from xpnn.backend.arrays import Array
from xpnn.estimators.classical import common
from xpnn.stored import Stored
from xpnn_kernels.cpu.program import aligned_zeros
from xpnn_kernels.cpu.records import CACHE_LINE
from xpnn_kernels.learning import rules
from xpnn_kernels.learning.run import run_rule

_DEFAULT_STEPS_PER_UNIT = 200
_NUMBERS_PER_BATCH = 1 << 19


def _whole_cache_lines(rows: int, cols: int, dtype: np.dtype) -> np.ndarray:
    """Zeros, with rows padded so that no vector straddles two cache lines."""
    per_line = CACHE_LINE // dtype.itemsize
    return aligned_zeros((rows, cols + -cols % per_line), dtype)


class SelfOrganizingMap(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Stored, BaseEstimator):
    """A grid of units. The one nearest each sample wins; it and its neighbours move toward it.

    Δw = rate · exp(-d² / 2 sigma²) · (x - w), where d is the distance to the winner on the grid.
    The rate falls in a line to 0. `sigma`, by default half the longer side, falls to `final_sigma`
    with 1 / sigma rising in a line. `epochs=None` takes enough for 200 steps a unit. `init` is
    "samples", or weights of the shape of `weights_`: (rows, cols, features).
    """

    _checks: ClassVar[checks.Checks] = {
        "rows": checks.whole_number,
        "cols": checks.whole_number,
        "epochs": checks.unless(None, checks.whole_number),
        "learning_rate": lambda name, rate: checks.between(name, checks.positive(name, rate), 0, 1),
        "sigma": checks.unless(None, partial(checks.between, least=1e-6)),
        "final_sigma": partial(checks.between, least=1e-6),
        "init": lambda name, init: (
            isinstance(init, str) and checks.named(name, init, {"samples": None})
        ),
        "shuffle": checks.switch,
    }

    def __init__(
        self,
        rows: int = 10,
        cols: int = 10,
        *,
        epochs: int | None = None,
        learning_rate: float = 0.5,
        sigma: float | None = None,
        final_sigma: float = 0.7,
        init: Any = "samples",
        shuffle: bool = True,
        random_state: Any = None,
        device: str = "cpu",
    ) -> None:
        self.rows = rows
        self.cols = cols
        self.epochs = epochs
        self.learning_rate = learning_rate
        self.sigma = sigma
        self.final_sigma = final_sigma
        self.init = init
        self.shuffle = shuffle
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Spread a new map over the rows of X. y is ignored."""
        checks.attributes(self, self._checks)
        X = common.read_samples(self, X)
        random = common.generator(self.random_state)
        shape, count = (self.rows, self.cols, X.shape[1]), self.rows * self.cols
        if isinstance(self.init, str):
            start = X[random.choice(len(X), count, replace=len(X) < count)]
        else:
            start = common.read_weights("init", self.init, shape, X.dtype).reshape(count, -1)
        epochs = self.epochs or common.epochs_for(_DEFAULT_STEPS_PER_UNIT * count, len(X))
        first_sigma = self.sigma or max(self.rows, self.cols) / 2
        last_sigma = min(self.final_sigma, first_sigma)
        with common.arrays_on(self.device) as xp:
            table = xp.asarray(_whole_cache_lines(X.shape[1] + 2, count, X.dtype))
            weights, distances, pulls = table[2:], table[0], table[1]
            weights[:, :count] = xp.asarray(start.T)
            places = [xp.arange(side, dtype=np.float64) for side in shape[:2]]
            bells = [xp.empty(side, X.dtype) for side in shape[:2]]
            grid = pulls[:count].reshape(shape[:2]), *places, *bells
            arrays = weights, distances, pulls, *grid, xp.asarray(X)
            for order, done in common.visits(
                len(X), epochs, random if self.shuffle else None, start.size
            ):
                sigmas = 1 / ((1 - done) / first_sigma + done / last_sigma)
                run_rule(rules.kohonen, *arrays, order, self.learning_rate * (1 - done), sigmas)
                common.require_no_divergence(distances[:count], "scale X to about unit size")
            self.weights_ = common.on_host(weights)[:, :count].T.copy().reshape(shape)
        return self

    def _measure(self, X: Any, summarise: Callable[[Array], Array]) -> np.ndarray:
        """`summarise(squared distances from some rows to every unit)`, for all the rows."""
        samples = common.read_new_samples(self, X)
        with common.arrays_on(self.device) as xp:
            units = xp.asarray(self.weights_.reshape(-1, samples.shape[1]), np.float64)
            middle = units.mean(axis=0)  # far from the origin, |x|² - 2 x·w + |w|² would cancel
            units = units - middle
            unit_squares, pieces = (units**2).sum(axis=1), []
            for batch in common.slices(
                len(samples), max(_NUMBERS_PER_BATCH // max(units.shape), 1)
            ):
                x = xp.asarray(samples[batch]) - middle
                squares = x @ (-2 * units.T)
                squares += unit_squares
                squares += xp.einsum("ij,ij->i", x, x)[:, None]
                piece = common.on_host(summarise(xp.maximum(squares, 0, out=squares)))
                pieces.append(piece.astype(samples.dtype) if piece.dtype.kind == "f" else piece)
        return np.concatenate(pieces)

    def transform(self, X: Any) -> Array:
        """The distance from each sample to each unit."""
        return common.like(self._measure(X, lambda squares: squares**0.5), X)

    def predict(self, X: Any) -> Array:
        """Each sample's winning unit, numbered along the rows: `divmod(unit, cols)` places it."""
        return common.like(self._measure(X, lambda squares: squares.argmin(axis=1)), X)

    def quantization_error(self, X: Any) -> float:
        """The mean distance from a sample to its winner."""
        return float(self._measure(X, lambda squares: squares.min(axis=1) ** 0.5).mean())

    def topographic_error(self, X: Any) -> float:
        """The share of samples whose two nearest units do not touch, even at a corner."""
        pairs = self._measure(X, lambda squares: squares.argsort(axis=1)[:, :2].copy())
        places = np.divmod(pairs, self.weights_.shape[1])
        return float(np.mean(np.ptp(places, axis=2).max(axis=0) > 1))

    def score(self, X: Any, y: Any = None) -> float:
        """Minus the quantization error, so that higher is better."""
        return -self.quantization_error(X)

    def u_matrix(self) -> np.ndarray:
        """Each unit's mean distance to the units around it. Ridges lie between clusters."""
        check_is_fitted(self)
        rows, cols, _ = self.weights_.shape
        padded = np.pad(self.weights_, ((1, 1), (1, 1), (0, 0)), constant_values=np.nan)
        gaps = [
            np.linalg.norm(padded[row : row + rows, col : col + cols] - self.weights_, axis=2)
            for row, col in np.ndindex(3, 3)
        ]
        return np.nansum(gaps, axis=0) / np.maximum(np.isfinite(gaps).sum(axis=0) - 1, 1)

    @property
    def _n_features_out(self) -> int:
        return self.weights_[..., 0].size

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
