"""What the MLP estimators need beyond a network's own formulas."""

import numpy as np

from xpnn_kernels.formulas import Values


def standardise(x: Values, centre: Values, gain: Values) -> Values:
    return (x - centre) * gain


def clip_and_standardise(
    x: Values, centre: Values, gain: Values, low: Values, high: Values
) -> Values:
    return standardise(np.minimum(np.maximum(x, low), high), centre, gain)


def half_squared_error(output: Values, target: Values, weight: Values) -> tuple[Values, Values]:
    miss = output - target
    return weight * 0.5 * np.sum(miss * miss, axis=-1, keepdims=True), weight * miss


def velocity_step(
    gradient: Values, value: Values, velocity: Values, lr: Values, keep: Values, ahead: Values
) -> tuple[Values, Values]:
    """Momentum with the rate inside the velocity. `ahead` is 1 for Nesterov's form, else 0."""
    step = lr * gradient
    velocity = keep * velocity - step
    return value + np.where(ahead > 0, keep * velocity - step, velocity), velocity


def sum_gradients(
    gradient: Values, value: Values, total: Values, keep: Values, share: Values, is_last: Values
) -> tuple[Values, Values]:
    """Add up the batches' gradients. The last batch leaves their sum in the parameter's place."""
    total = keep * total + share * gradient
    return np.where(is_last > 0, total, value), total
