"""What the MLP estimators need beyond a network's own formulas."""

import math

import numpy as np

from xpnn_kernels.formulas import Values


def _clip(x: Values, low: Values, high: Values) -> Values:
    return np.minimum(np.maximum(x, low), high)


def ramp(x: Values, centre: Values, low: Values, high: Values, slope: Values) -> Values:
    """Rises between `low` and `high`, is level outside them, and is exactly zero at `centre`."""
    return (_clip(x, low, high) - _clip(centre, low, high)) * slope


def add_ramp(
    total: Values, x: Values, centre: Values, low: Values, high: Values, slope: Values
) -> Values:
    return total + ramp(x, centre, low, high, slope)


def add_ramp_backward(
    total: Values, error: Values, x: Values, low: Values, high: Values, slope: Values
) -> Values:
    return total + np.where(x < low, 0, np.where(x < high, error * slope, 0))


def nan_outside(value: Values, x: Values, low: Values, high: Values) -> Values:
    return np.where(x < low, math.nan, np.where(x > high, math.nan, value))


def flagged_ramp(
    x: Values, centre: Values, low: Values, high: Values, slope: Values, least: Values, most: Values
) -> Values:
    return nan_outside(ramp(x, centre, low, high, slope), x, least, most)


def excess(x: Values, low: Values, high: Values) -> Values:
    """Above zero for a row that goes outside these limits."""
    return np.max(np.maximum(low - x, x - high), axis=-1, keepdims=True)


def hold(y: Values, low: Values, high: Values, excess: Values) -> Values:
    return np.where(excess > 0, _clip(y, low, high), y)


def hold_backward(error: Values, y: Values, held: Values) -> Values:
    return np.where(y == held, error, 0)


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
