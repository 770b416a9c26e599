"""Activations and their slopes. To add one, write its formulas and list it in `ACTIVATIONS`."""

import math
from dataclasses import dataclass

import numpy as np

from xpnn_kernels.formulas import Formula, Values

LEAK = 0.01


def relu(x: Values) -> Values:
    """max(x, 0)"""
    return np.maximum(x, 0)


def relu_backward(error: Values, y: Values) -> Values:
    return np.where(y <= 0, 0, error)  # as in PyTorch, a NaN output passes its error on


def leaky_relu(x: Values) -> Values:
    """x where it is positive, else 0.01 x"""
    return np.where(x > 0, x, LEAK * x)


def leaky_relu_backward(error: Values, y: Values) -> Values:
    return np.where(y > 0, error, LEAK * error)


def tanh(x: Values) -> Values:
    """The hyperbolic tangent."""
    return np.tanh(x)


def tanh_backward(error: Values, y: Values) -> Values:
    return error * (1 - y * y)


def sigmoid(x: Values) -> Values:
    """1 / (1 + exp(-x))"""
    small = np.exp(-np.abs(x))  # cannot overflow
    return np.where(x > 0, 1, small) / (1 + small)


def sigmoid_backward(error: Values, y: Values) -> Values:
    return error * y * (1 - y)


def elu(x: Values) -> Values:
    """x where it is positive, else exp(x) - 1"""
    return np.where(x > 0, x, np.expm1(np.minimum(x, 0)))


def elu_backward(error: Values, x: Values) -> Values:
    return error * np.exp(np.minimum(x, 0))


def swish(x: Values) -> Values:
    """x sigmoid(x)"""
    return x * sigmoid(x)


def swish_backward(error: Values, x: Values) -> Values:
    gate = sigmoid(x)
    return error * gate * (1 + x * (1 - gate))


def normal_cdf(x: Values) -> Values:
    from scipy.special import ndtr  # slow to import

    return ndtr(x)


def normal_density(x: Values) -> Values:
    return np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


def gelu(x: Values) -> Values:
    """x times the normal distribution function: the exact form, not the tanh approximation."""
    return x * normal_cdf(x)


def gelu_backward(error: Values, x: Values) -> Values:
    return error * (normal_cdf(x) + x * normal_density(x))


def softplus(x: Values) -> Values:
    """log(1 + exp(x))"""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def softplus_backward(error: Values, x: Values) -> Values:
    return error * sigmoid(x)


def softmax(x: Values) -> Values:
    """exp(x), scaled to sum to one along the last axis."""
    powers = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return powers / np.sum(powers, axis=-1, keepdims=True)


def softmax_backward(error: Values, y: Values) -> Values:
    return y * (error - np.sum(error * y, axis=-1, keepdims=True))


@dataclass(frozen=True)
class Activation:
    forward: Formula
    backward: Formula
    backward_reads_output: bool
    """Whether `backward` takes the output, which spares the step from storing the input."""

    def with_slope(self, x: Values) -> tuple[Values, Values]:
        """If `backward` reads the input, it repeats most of `forward`. Together they share that."""
        return self.forward(x), self.backward(1.0, x)


ACTIVATIONS = {
    activation.forward.__name__: activation
    for activation in (
        Activation(relu, relu_backward, True),
        Activation(leaky_relu, leaky_relu_backward, True),
        Activation(tanh, tanh_backward, True),
        Activation(sigmoid, sigmoid_backward, True),
        Activation(elu, elu_backward, False),
        Activation(swish, swish_backward, False),
        Activation(gelu, gelu_backward, False),
        Activation(softplus, softplus_backward, False),
        Activation(softmax, softmax_backward, True),
    )
}
