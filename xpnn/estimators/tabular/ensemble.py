"""The layers of a fitted model, which go from cells to the answer in one trace."""

import numpy as np

from xpnn.activations import softmax
from xpnn.backend.arrays import Array
from xpnn.estimators.tabular.features import Features
from xpnn.estimators.tabular.member import Member
from xpnn.estimators.tabular.objectives import exponential
from xpnn.estimators.tabular.statistics import Statistics
from xpnn.layers.base import BaseLayer


class Inputs(BaseLayer):
    """What the members read."""

    def __init__(self, features: Features, statistics: Statistics) -> None:
        self.features, self.statistics = features, statistics

    def forward(self, x: Array) -> Array:
        return np.concatenate([self.features(x), self.statistics(x)], axis=1)


def sharpened(probabilities: Array, sharpness: float) -> Array:
    """Temperature scaling. No class is ever impossible."""
    return softmax(np.log(probabilities + 1e-12) * sharpness)


class Probabilities(BaseLayer):
    """The weighted mean of the members' probabilities, calibrated."""

    def __init__(self, members: list[Member], shares: np.ndarray, sharpness: float) -> None:
        self.members, self.shares, self.sharpness = members, shares, sharpness

    def forward(self, x: Array) -> Array:
        logits = np.stack([member(x) for member in self.members], axis=1)
        return sharpened((softmax(logits) * self.shares[:, None]).sum(axis=1), self.sharpness)


def means_of(outputs: Array, is_logarithm: bool, bounds: tuple[float, float]) -> Array:
    return np.clip(exponential(outputs) if is_logarithm else outputs, *bounds)


def with_mean(x: Array, mean: Array) -> Array:
    """What the members that predict the spread read."""
    return np.concatenate([x, np.sign(mean) * np.log1p(4 * np.abs(mean))], axis=1)


class Quantity(BaseLayer):
    """Two columns, in the scaled target's units: the members' weighted mean, and its spread."""

    def __init__(
        self,
        members: list[Member],
        shares: np.ndarray,
        is_logarithm: bool,
        bounds: tuple[float, float],
        spreaders: list[Member],
    ) -> None:
        self.members, self.shares, self.spreaders = members, shares, spreaders
        self.is_logarithm, self.bounds = is_logarithm, bounds

    def forward(self, x: Array) -> Array:
        outputs = np.concatenate([member(x) for member in self.members], axis=1)
        means = means_of(outputs, self.is_logarithm, self.bounds)
        mean = (means * self.shares).sum(axis=1, keepdims=True)
        x = with_mean(x, mean)
        spread = sum(member(x) for member in self.spreaders) / len(self.spreaders)
        return np.concatenate([mean, exponential(spread)], axis=1)
