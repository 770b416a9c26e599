"""Padded sequences. A mask is 1 where a step counts, and 0 elsewhere."""

import numpy as np

from xpnn_kernels.formulas import Values


def differs(tokens: Values, padding: Values) -> Values:
    return 1 - (tokens == padding).astype(tokens.dtype)


def masked(x: Values, mask: Values) -> Values:
    return np.where(mask > 0, x, 0)


def either(mask: Values, other: Values) -> Values:
    return np.maximum(mask, other)


def row_sum(x: Values) -> Values:
    return np.sum(x, axis=-1, keepdims=True)


def shares(mask: Values) -> Values:
    """The weights of a mean over the steps of each row."""
    return mask / np.maximum(row_sum(mask), 1)


def running_rates(count: Values, momentum: Values) -> tuple[Values, Values]:
    """Batch norm's momentum, and what unbiases its variance. One value tells it nothing."""
    return np.where(count > 1, momentum, 0), count / np.maximum(count - 1, 1)


def rescaled(weights: Values, wanted: Values, total: Values, factor: Values) -> Values:
    """Weights whose sum is `total`, scaled to a sum of `wanted` times `factor`."""
    return np.where(total > 0, weights * (wanted * factor / total), 0)
