"""Each layer's forward pass in plain NumPy, by which every contender's weights are judged."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import expit, ndtr, softmax

from xpnn.bench import layers

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "relu": lambda z: np.maximum(z, 0),
    "tanh": np.tanh,
    "sigmoid": expit,
    "leaky_relu": lambda z: np.maximum(z, z / 100),
    "elu": lambda z: np.where(z > 0, z, np.expm1(z)),
    "swish": lambda z: z * expit(z),
    "gelu": lambda z: z * ndtr(z),
    "softplus": lambda z: np.logaddexp(z, 0),
}


def function_of(layer: layers.Layer) -> Callable[..., np.ndarray]:
    match layer:
        case layers.Dense():
            return lambda x, weights, bias: x @ weights + bias
        case layers.Activation(name):
            return _ACTIVATIONS[name]
        case layers.Conv():
            return partial(_convolve, layer)
        case layers.MaxPool(size):
            return lambda x: _windows(x, size, size).max(axis=(4, 5))
        case layers.GlobalAvgPool():
            return lambda x: x.mean(axis=(2, 3))
        case layers.Flatten():
            return lambda x: x.reshape(len(x), -1)
        case layers.BatchNorm():
            return lambda x, gain, bias: (
                _normalised(x, (0, 2, 3)) * gain[:, None, None] + bias[:, None, None]
            )
        case layers.LayerNorm():
            return lambda x, gain, bias: _normalised(x, (-1,)) * gain + bias
        case layers.Embedding():
            return lambda tokens, table: table[tokens]
        case layers.Scale():
            return np.multiply
        case layers.Positions():
            return np.add
        case layers.Attention(_, heads):
            return partial(_attend, heads)
        case layers.Lstm():
            return _lstm
    raise TypeError(f"unknown layer {layer}")


def _windows(images: np.ndarray, size: int, stride: int) -> np.ndarray:
    return sliding_window_view(images, (size, size), axis=(2, 3))[:, :, ::stride, ::stride]


def _convolve(
    layer: layers.Conv, x: np.ndarray, weights: np.ndarray, bias: np.ndarray | int = 0
) -> np.ndarray:
    padded = np.pad(x, [(0, 0)] * 2 + [(layer.padding, layer.padding)] * 2)
    windows = _windows(padded, layer.kernel, layer.stride)
    return (np.tensordot(windows, weights, ((1, 4, 5), (1, 2, 3))) + bias).transpose(0, 3, 1, 2)


def _normalised(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    variance = x.var(axes, keepdims=True)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(variance + layers.NORM_EPSILON)


def _attend(heads: int, x: np.ndarray, *parameters: np.ndarray) -> np.ndarray:
    weights, bias, out_weights, out_bias = parameters
    count, length, width = x.shape
    q, k, v = (x @ weights + bias).reshape(count, length, 3, heads, -1).transpose(2, 0, 3, 1, 4)
    scores = np.where(np.tri(length), q @ k.mT / np.sqrt(width // heads), -np.inf)
    return (softmax(scores, axis=-1) @ v).swapaxes(1, 2).reshape(x.shape) @ out_weights + out_bias


def _lstm(
    x: np.ndarray, weights: np.ndarray, recurrent: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    hidden = cell = np.zeros((len(x), len(recurrent)))
    outputs = []
    for step in x.swapaxes(0, 1):
        enter, keep, new, show = np.split(step @ weights + hidden @ recurrent + bias, 4, axis=1)
        cell = expit(keep) * cell + expit(enter) * np.tanh(new)
        hidden = expit(show) * np.tanh(cell)
        outputs.append(hidden)
    return np.stack(outputs, axis=1)
