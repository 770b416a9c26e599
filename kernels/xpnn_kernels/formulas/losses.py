"""Loss terms. Each returns the weighted loss of a row and its gradient by the row's outputs."""

import numpy as np

from xpnn_kernels.formulas import Values
from xpnn_kernels.formulas.activations import sigmoid, softplus


def _weighted(terms: Values, slopes: Values, weight: Values) -> tuple[Values, Values]:
    return weight * np.sum(terms, axis=-1, keepdims=True), weight * slopes


def mse(output: Values, target: Values, weight: Values) -> tuple[Values, Values]:
    miss = output - target
    return _weighted(miss * miss, 2 * miss, weight)


def mae(output: Values, target: Values, weight: Values) -> tuple[Values, Values]:
    miss = output - target
    return _weighted(np.abs(miss), np.sign(miss), weight)


def huber(output: Values, target: Values, weight: Values) -> tuple[Values, Values]:
    miss = output - target
    slope = np.minimum(np.maximum(miss, -1), 1)
    return _weighted(slope * (miss - 0.5 * slope), slope, weight)


def poisson(log_rate: Values, count: Values, weight: Values) -> tuple[Values, Values]:
    rate = np.exp(log_rate)
    return _weighted(rate - count * log_rate, rate - count, weight)


def binary_cross_entropy(logit: Values, target: Values, weight: Values) -> tuple[Values, Values]:
    # Splitting off the linear part keeps a small loss from cancelling against a large logit.
    terms = np.maximum(logit, 0) - logit * target + softplus(-np.abs(logit))
    return _weighted(terms, sigmoid(logit) - target, weight)


def cross_entropy(logits: Values, target: Values, weight: Values) -> tuple[Values, Values]:
    shifted = logits - np.max(logits, axis=-1, keepdims=True)
    powers = np.exp(shifted)
    total = np.sum(powers, axis=-1, keepdims=True)
    mass = np.sum(target, axis=-1, keepdims=True)
    return _weighted(target * (np.log(total) - shifted), powers * (mass / total) - target, weight)


def one_hot(classes: Values, label: Values) -> Values:
    """`classes` is the row 0, 1, 2, ..."""
    return (classes == label).astype(classes.dtype)
