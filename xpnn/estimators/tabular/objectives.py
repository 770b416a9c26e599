"""What a member's outputs mean, and the loss that it is trained by.

Each takes the targets, `(rows, 1)`, and the outputs, `(rows, members, outputs)`, and returns a loss
for each row and member. They run on arrays and in traces alike.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from xpnn.autodiff import stop_gradient
from xpnn.backend.arrays import Array

Objective: TypeAlias = Callable[[Array, Array], Array]

SPREAD_LEVEL = 0.8
_LARGEST_LOGARITHM = 30


def cross_entropy(y: Array, logits: Array) -> Array:
    """Of class numbers."""
    logits = logits - stop_gradient(logits.max(axis=-1, keepdims=True))
    is_true = y[..., None] == np.arange(logits.shape[-1])
    return np.log(np.exp(logits).sum(axis=-1)) - (logits * is_true).sum(axis=-1)


def squared_error(y: Array, means: Array) -> Array:
    return (means[..., 0] - y) ** 2


def poisson_deviance(y: Array, logarithms: Array) -> Array:
    """Its best output is the logarithm of the mean, which a fit to log(y) falls short of."""
    log_mean = logarithms[..., 0]
    log_y = np.log(np.maximum(y, 1e-30))
    return 2 * (y * (log_y - log_mean) - y + exponential(log_mean))


def exponential(logarithm: Array) -> Array:
    return np.exp(np.minimum(logarithm, _LARGEST_LOGARITHM))


def pinball(y: Array, quantiles: Array) -> Array:
    """Its best output is the quantile `SPREAD_LEVEL` of y."""
    excess = y - quantiles[..., 0]
    return np.maximum(SPREAD_LEVEL * excess, (SPREAD_LEVEL - 1) * excess)
