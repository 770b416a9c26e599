"""Linear units that learn by Hebb's, Oja's or Sanger's rule."""

import warnings
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from xpnn import checks
from xpnn.backend.arrays import Array
from xpnn.estimators.classical import common
from xpnn.stored import Stored
from xpnn_kernels.learning import rules
from xpnn_kernels.learning.run import run_rule

_RULES = {"hebb": rules.hebb, "oja": rules.oja, "sanger": rules.sanger}
_DEFAULT_STEPS = 100_000
_HEBB_GROWTH = 10  # at the automatic rate, a fit grows the weights by at most e to this power
_STREAM_HALF_LIFE = 5000  # the steps after which partial_fit's automatic rate has halved


class HebbianLearner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Stored, BaseEstimator):
    """Linear units, y = w · x, that learn one sample at a time with no target.

    "hebb":   Δw = rate · y · x, which grows without bound.
    "oja":    Δw = rate · y · (x - y · w), which finds the first principal component. Several
              units each subtract what all of them explain, and so span the first few.
    "sanger": each unit subtracts what it and the units before it explain, which finds the first
              `n_components` principal components in order.

    A number for `learning_rate` is used unchanged; "auto" suits the size of the data, and falls.
    `epochs=None` takes enough for 100,000 steps. `center` subtracts the mean, as PCA does.
    """

    _checks: ClassVar[checks.Checks] = {
        "n_components": checks.whole_number,
        "rule": partial(checks.named, known=_RULES),
        "learning_rate": checks.unless("auto", checks.positive),
        "epochs": checks.unless(None, checks.whole_number),
        "center": checks.switch,
        "shuffle": checks.switch,
    }

    def __init__(
        self,
        n_components: int = 1,
        *,
        rule: str = "sanger",
        learning_rate: float | str = "auto",
        epochs: int | None = None,
        center: bool = True,
        init: Any = None,
        shuffle: bool = True,
        random_state: Any = None,
        device: str = "cpu",
    ) -> None:
        self.n_components = n_components
        self.rule = rule
        self.learning_rate = learning_rate
        self.epochs = epochs
        self.center = center
        self.init = init
        self.shuffle = shuffle
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn `components_` afresh from the rows of X. y is ignored."""
        X = self._take_in(X, is_first=True)
        self._train(X, self.epochs or common.epochs_for(_DEFAULT_STEPS, len(X)), is_stream=False)
        outputs = X @ self.components_.T
        self.explained_variance_ = np.square(outputs, dtype=float).sum(axis=0) / max(len(X) - 1, 1)
        if self.rule != "hebb" and not self._has_settled(X, outputs):
            warnings.warn(
                "the components have not settled on the principal ones; raise epochs, ask for "
                "fewer components, or bring the features to one scale",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """One pass over more samples, centred on the mean of all so far."""
        self._train(self._take_in(X, is_first=not hasattr(self, "components_")), 1, is_stream=True)
        return self

    def _start(self, features: int) -> None:
        if self.n_components > features:
            raise ValueError(f"n_components={self.n_components} exceeds n_features={features}")
        self._random = common.generator(self.random_state)
        shape = self.n_components, features
        if self.init is None:
            self.components_ = np.linalg.qr(self._random.standard_normal(shape).T)[0].T
        else:
            self.components_ = common.read_weights("init", self.init, shape, np.float64)
        self.mean_ = np.zeros(features)
        self.n_samples_seen_: int = 0
        self._steps: int = 0
        self._mean_energy: float = 0.0
        self._most_energy: float = 0.0

    def _take_in(self, X: Any, is_first: bool) -> np.ndarray:
        """Updates what is known of the data, and returns them centred."""
        checks.attributes(self, self._checks)
        X = common.read_samples(self, X, reset=is_first)
        if is_first:
            self._start(X.shape[1])
        self.n_samples_seen_ += len(X)
        share = len(X) / self.n_samples_seen_
        if self.center:
            self.mean_ = self.mean_ + share * (X.mean(axis=0, dtype=np.float64) - self.mean_)
            X = X - self.mean_.astype(X.dtype)
        energies = np.einsum("ij,ij->i", X, X)
        self._mean_energy += share * (float(energies.mean(dtype=np.float64)) - self._mean_energy)
        self._most_energy = max(self._most_energy, float(energies.max()))
        return X

    def _rates(self, done: np.ndarray, steps: int, is_stream: bool) -> np.ndarray:
        if not isinstance(self.learning_rate, str):
            return np.full(len(done), float(self.learning_rate))
        # Oja's and Sanger's rules are stable while rate · |x|² stays under 1.
        rate = 1 / (max(10 * self._mean_energy, 2 * self._most_energy) or 1)
        if self.rule == "hebb":
            planned = _DEFAULT_STEPS if is_stream else steps
            return np.full(len(done), min(rate, _HEBB_GROWTH / planned / (self._mean_energy or 1)))
        if is_stream:
            return rate / (1 + (self._steps + done * steps) / _STREAM_HALF_LIFE)
        return rate * (1 - done) ** 2

    def _train(self, X: np.ndarray, epochs: int, is_stream: bool) -> None:
        shape, steps = (self.n_components, X.shape[1]), epochs * len(X)
        start = common.read_weights("components_", self.components_, shape, X.dtype)
        random = self._random if self.shuffle else None
        cause = "lower learning_rate" + (
            ", or use rule='oja': Hebb's rule grows without bound" if self.rule == "hebb" else ""
        )
        with common.arrays_on(self.device) as xp:
            weights, samples = xp.asarray(start), xp.asarray(X)
            scratch = [xp.empty(size, X.dtype) for size in shape]
            for order, done in common.visits(len(X), epochs, random, start.size):
                rates = self._rates(done, steps, is_stream)
                run_rule(_RULES[self.rule], weights, *scratch, samples, order, rates)
                common.require_no_divergence(weights, cause)
            self.components_ = common.on_host(weights)
        self._steps += steps

    def _has_settled(self, X: np.ndarray, outputs: np.ndarray) -> bool:
        """Whether the rule's mean update is small beside each unit's own variance."""
        products = outputs.T @ outputs
        explained = np.tril(products) if self.rule == "sanger" else products
        drift = np.linalg.norm(outputs.T @ X - explained @ self.components_, axis=1)
        return bool(np.all(drift <= 0.1 * products.diagonal()))

    def transform(self, X: Any) -> Array:
        """Each unit's output."""
        samples = common.read_new_samples(self, X)
        dtype = samples.dtype
        return common.like(
            (samples - self.mean_.astype(dtype)) @ self.components_.T.astype(dtype), X
        )

    def inverse_transform(self, X: Any) -> Array:
        """The samples that these outputs stand for."""
        check_is_fitted(self)
        outputs = check_array(common.on_host(X))
        return common.like(outputs @ np.linalg.pinv(self.components_).T + self.mean_, X)

    @property
    def _n_features_out(self) -> int:
        return len(self.components_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
