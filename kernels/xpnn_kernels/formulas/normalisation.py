"""Layer and batch normalisation. `share` is one over the count of values in a mean."""

import numpy as np

from xpnn_kernels.formulas import Values


def _mean(x: Values, share: Values) -> Values:
    return np.sum(x, axis=-1, keepdims=True) * share


def moment_terms(x: Values, rough_mean: Values, share: Values) -> tuple[Values, Values]:
    """Summed, these are the first two moments about the rough mean."""
    centred = x - rough_mean
    first = centred * share
    return first, first * centred


def mean_and_variance(rough_mean: Values, first: Values, second: Values) -> tuple[Values, Values]:
    """The first moment is what rounding cost the rough mean.

    That is tiny beside the mean, but not beside the deviation of values that are nearly equal.
    """
    return rough_mean + first, np.maximum(second - first * first, 0)


def layer_norm(
    x: Values, gain: Values, bias: Values, share: Values, eps: Values
) -> tuple[Values, Values, Values]:
    """Also returns each row's mean, and its scale: one over its deviation."""
    rough_mean = _mean(x, share)
    centred = x - rough_mean
    moments = _mean(centred, share), _mean(centred * centred, share)
    mean, variance = mean_and_variance(rough_mean, *moments)
    scale = 1 / np.sqrt(variance + eps)
    return (x - mean) * scale * gain + bias, mean, scale


def layer_norm_backward(
    error: Values, x: Values, gain: Values, mean: Values, scale: Values, share: Values
) -> Values:
    normal, pulled = (x - mean) * scale, error * gain
    return scale * (pulled - _mean(pulled, share) - normal * _mean(pulled * normal, share))


def gain_terms(error: Values, x: Values, mean: Values, scale: Values) -> tuple[Values, Values]:
    """Summed over the rows, these are the gradients of the gain and of the bias."""
    return error * ((x - mean) * scale), error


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
