"""A data set in memory."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from xpnn.backend.arrays import Array, Shape, as_real_array
from xpnn.data.validation import require_between, require_finite


@dataclass(frozen=True)
class Samples:
    """x, y and weights as matrices with a row a sample. x and y are views of the user's arrays."""

    x: Array
    x_shape: Shape
    """Of one sample, as it was given."""
    y: Array | None = None
    y_shape: Shape = ()
    weights: Array | None = None
    """Their mean over `rows` is one."""
    rows: np.ndarray | None = None
    """The rows that belong to the set; None for all."""

    def __len__(self) -> int:
        return len(self.x if self.rows is None else self.rows)

    def order(self, random: np.random.Generator | None = None) -> np.ndarray:
        if random is not None:
            return random.permutation(len(self.x) if self.rows is None else self.rows)
        return np.arange(len(self.x)) if self.rows is None else self.rows

    def without_targets(self) -> "Samples":
        return Samples(self.x, self.x_shape, rows=self.rows)

    def subset(self, rows: np.ndarray) -> "Samples":
        weights = None if self.weights is None else with_mean_one(self.weights, rows)
        return replace(self, rows=rows, weights=weights)


def with_mean_one(weights: Array, rows: np.ndarray | slice) -> Array:
    largest = weights[rows].max()
    if largest == 0:
        raise ValueError("sample_weight is zero for every row")
    scaled = weights / largest  # so that their sum cannot overflow
    return scaled / scaled[rows].mean()


def _matrix(
    value: Any, name: str, dtype: np.dtype, count: int | None = None
) -> tuple[Array, Shape]:
    array = as_real_array(value, name)
    if array.ndim == 0:
        raise ValueError(
            f"{name} must have a row for each sample, but it is the one number {array}"
        )
    if count is not None and len(array) != count:
        raise ValueError(f"x has {count} rows, but {name} has {len(array)}")
    if array.size == 0:
        lack = "columns" if len(array) else "rows"
        raise ValueError(f"{name} has no {lack}: its shape is {array.shape}")
    matrix = array.reshape(len(array), -1)
    require_finite(matrix, name, dtype)
    return matrix, array.shape[1:]


def checked_weights(sample_weight: Any, count: int) -> Array:
    weights, shape = _matrix(sample_weight, "sample_weight", np.dtype(np.float64), count)
    if weights.shape[1] != 1:
        raise ValueError(f"sample_weight must be one number a row, not of shape {(count, *shape)}")
    require_between(weights, 0, np.inf, "sample_weight must not be negative")
    return with_mean_one(weights.astype(np.float64), slice(None))


def checked_samples(x: Any, y: Any, sample_weight: Any, dtype: np.dtype) -> Samples:
    x, x_shape = _matrix(x, "x", dtype)
    y, y_shape = (None, ()) if y is None else _matrix(y, "y", dtype, len(x))
    weights = None if sample_weight is None else checked_weights(sample_weight, len(x))
    return Samples(x, x_shape, y, y_shape, weights)
