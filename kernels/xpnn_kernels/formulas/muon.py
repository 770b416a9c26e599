"""The parts of Muon's update that lie between its matrix products."""

import numpy as np

from xpnn_kernels.formulas import Values


def look_ahead(
    gradient: Values, momentum: Values, share: Values, reach: Values
) -> tuple[Values, Values]:
    """The new momentum, and the direction: `reach` of the way from the gradient to it."""
    momentum = momentum + share * (gradient - momentum)
    return momentum, gradient + reach * (momentum - gradient)


def inverse_norm(partial_sums: Values, eps: Values) -> Values:
    return 1 / np.maximum(np.sqrt(np.sum(partial_sums, axis=-1, keepdims=True)), eps)


def quadratic(
    square: Values, gram: Values, identity: Values, a: Values, b: Values, c: Values
) -> Values:
    return a * identity + b * gram + c * square


def descend(direction: Values, value: Values, lr: Values, shrink: Values, gain: Values) -> Values:
    return shrink * value - (lr * gain) * direction


def add_multiple(gradient: Values, value: Values, factor: Values) -> Values:
    return gradient + factor * value
