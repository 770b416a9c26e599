"""The values that fill gaps."""

from typing import Any

import numpy as np
from scipy import sparse

_SAMPLE_ROWS = 2048


def sample_rows(count: int) -> np.ndarray | slice:
    """Enough rows for a quantile, and the same ones each time."""
    if count <= _SAMPLE_ROWS:
        return slice(None)
    return np.sort(np.random.default_rng(0).choice(count, _SAMPLE_ROWS, replace=False))


def medians(numbers: Any, gapped: np.ndarray) -> np.ndarray:
    """Of each column, or NaN where it has only gaps. `gapped` lists the columns that have any."""
    found = _medians(numbers[sample_rows(numbers.shape[0])])
    if len(gapped):  # a sample could miss their few values
        found[gapped] = _medians(numbers[:, gapped])
    return found


def _medians(numbers: Any) -> np.ndarray:
    rows, width = numbers.shape
    if sparse.issparse(numbers):  # where most values are zero, so is the median
        nonzero = np.bincount(numbers.indices, minlength=width)
        gaps = np.bincount(numbers.indices[np.isnan(numbers.data)], minlength=width)
        filled, found = np.flatnonzero(2 * nonzero >= rows + gaps), np.zeros(width)
        found[filled] = _medians(numbers[:, filled].toarray())
        return found
    # Sorting is several times as fast as NumPy's own median, above all where values repeat.
    columns = np.array(numbers.T, np.result_type(numbers, np.float32), order="C")
    counts, each = rows - np.isnan(columns).sum(axis=1), np.arange(width)
    columns.sort()  # which puts NaN last
    low, high = columns[each, (counts - 1) // 2], columns[each, counts // 2]
    return low.astype(np.float64) / 2 + high.astype(np.float64) / 2
