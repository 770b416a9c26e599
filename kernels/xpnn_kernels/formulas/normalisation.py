"""Layer and batch normalisation. `share` is one over the count of values in a mean."""

import numpy as np

from xpnn_kernels.formulas import Values


def _mean(x: Values, share: Values) -> Values:
    return np.sum(x, axis=-1, keepdims=True) * share


def layer_norm(
    x: Values, gain: Values, bias: Values, share: Values, eps: Values
) -> tuple[Values, Values, Values]:
    """Also returns each row's mean, and its scale: one over its deviation."""
    mean = _mean(x, share)
    centred = x - mean
    scale = 1 / np.sqrt(_mean(centred * centred, share) + eps)
    return centred * scale * gain + bias, mean, scale


def layer_norm_backward(
    error: Values, x: Values, gain: Values, mean: Values, scale: Values, share: Values
) -> Values:
    normal, pulled = (x - mean) * scale, error * gain
    return scale * (pulled - _mean(pulled, share) - normal * _mean(pulled * normal, share))


def gain_terms(error: Values, x: Values, mean: Values, scale: Values) -> tuple[Values, Values]:
    """Summed over the rows, these are the gradients of the gain and of the bias."""
    return error * ((x - mean) * scale), error


def squared_distance(x: Values, mean: Values, share: Values) -> Values:
    centred = x - mean
    return centred * centred * share


def running(
    old_mean: Values,
    old_variance: Values,
    mean: Values,
    variance: Values,
    momentum: Values,
    unbias: Values,
) -> tuple[Values, Values]:
    return old_mean + momentum * (mean - old_mean), old_variance + momentum * (
        unbias * variance - old_variance
    )


def gains(variance: Values, weights: Values, eps: Values) -> tuple[Values, Values]:
    scale = 1 / np.sqrt(variance + eps)
    return scale, scale * weights


def batch_norm(x: Values, mean: Values, gain: Values, bias: Values) -> Values:
    return (x - mean) * gain + bias


def batch_norm_backward(
    error: Values,
    x: Values,
    mean: Values,
    scale: Values,
    gain: Values,
    by_weights: Values,
    by_bias: Values,
    share: Values,
) -> Values:
    return gain * (error - share * (by_bias + (x - mean) * scale * by_weights))
