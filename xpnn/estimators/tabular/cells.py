"""A table's values in float32, which is what the networks read."""

from typing import NamedTuple

import numpy as np

from xpnn.backend.arrays import Array

FARTHEST = 1e15
"""From the centre, in scales. Its square still fits float32."""

GAP = 1e18
"""Stands for a missing number, since a network refuses NaN."""

_MOST_SAMPLED = 50_000


def is_gap(cells: Array) -> Array:
    return cells > 10 * FARTHEST


def known_values(column: np.ndarray) -> np.ndarray:
    """Sorted, and without the gaps. Of a long column, an even sample that keeps both ends."""
    values = np.sort(column)
    values = values[: np.searchsorted(values, np.nan)]
    if len(values) <= _MOST_SAMPLED:
        return values
    return values[np.linspace(0, len(values) - 1, _MOST_SAMPLED).astype(int)]


class Scaling(NamedTuple):
    """It is done in float64, so a small change in a large number, such as a time, survives."""

    centres: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, matrix: np.ndarray, numbers: int) -> "Scaling":
        """The first `numbers` columns get their median and their spread. Codes stay as they are."""
        centres, scales = np.zeros(matrix.shape[1]), np.ones(matrix.shape[1])
        for column in range(numbers):
            if len(values := known_values(matrix[:, column])):
                places = (np.array([0, 0.25, 0.5, 0.75, 1]) * (len(values) - 1)).round()
                least, low, centres[column], high, most = values[places.astype(int)] / 2
                scales[column] = 2 * (high - low) or most - least or 1
                centres[column] *= 2  # halves cannot overflow when they are subtracted
        return cls(centres, np.minimum(scales, np.finfo(float).max))

    def cells(self, matrix: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            scaled = matrix - self.centres
            scaled /= self.scales
        np.minimum(np.maximum(scaled, -FARTHEST, out=scaled), FARTHEST, out=scaled)
        return np.fmin(scaled, GAP, out=scaled).astype(np.float32, order="C")
