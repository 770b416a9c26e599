"""The layers in JAX, with channels last in images and kernels, which XLA prefers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax import numpy as jnp

from xpnn.bench import layers


@dataclass(frozen=True)
class Style:
    """Choices that change the speed and not the network."""

    pools_by_reshape: bool = True
    library_attention: bool = False
    lstm_unroll: int = 1
    bfloat16: bool = False

    def product(self, function: Callable[..., Array], a: Array, b: Array) -> Array:
        if not self.bfloat16:
            return function(a, b)
        return function(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)).astype(a.dtype)

    def dense(self, x: Array, weights: Array, bias: Array) -> Array:
        # XLA transposes its way through the gradient of a product with three axes.
        y = self.product(jnp.matmul, x.reshape(-1, x.shape[-1]), weights) + bias
        return y.reshape(*x.shape[:-1], -1)


def function_of(style: Style, layer: layers.Layer) -> Callable[..., Array]:
    match layer:
        case layers.Dense():
            return style.dense
        case layers.Activation("gelu"):
            return partial(jax.nn.gelu, approximate=False)
        case layers.Activation(name):
            return getattr(jax.nn, name)
        case layers.Conv():
            return partial(_convolve, style, layer)
        case layers.MaxPool(size):
            return partial(_max_pool, style, size)
        case layers.GlobalAvgPool():
            return lambda x: x.mean((1, 2))
        case layers.Flatten():
            return lambda x: x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        case layers.Norm():
            axes = (0, 1, 2) if isinstance(layer, layers.BatchNorm) else -1
            normalise = partial(jax.nn.standardize, axis=axes, epsilon=layers.NORM_EPSILON)
            return lambda x, gain, bias: normalise(x) * gain + bias
        case layers.Embedding():
            return lambda tokens, table: table[tokens]
        case layers.Scale():
            return jnp.multiply
        case layers.Positions():
            return jnp.add
        case layers.Attention(_, heads):
            return partial(_attend, style, heads)
        case layers.Lstm():
            return partial(_lstm, style)
    raise TypeError(f"unknown layer {layer}")


def _convolve(style: Style, layer: layers.Conv, x: Array, weights: Array, *bias: Array) -> Array:
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=(layer.stride,) * 2,
        padding=[(layer.padding,) * 2] * 2,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return sum(bias, style.product(convolve, x, weights))


def _max_pool(style: Style, size: int, x: Array) -> Array:
    if not style.pools_by_reshape:
        window = 1, size, size, 1
        return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")
    down, across = x.shape[1] // size, x.shape[2] // size
    whole = x[:, : down * size, : across * size]
    return whole.reshape(len(x), down, size, across, size, -1).max((2, 4))


def _attend(style: Style, heads: int, x: Array, *own: Array) -> Array:
    count, length, width = x.shape
    parts = jnp.split(style.dense(x, *own[:2]), 3, axis=2)
    q, k, v = (part.reshape(count, length, heads, -1) for part in parts)
    if style.library_attention:
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
    else:
        q, k, v = (part.swapaxes(1, 2) for part in (q, k, v))
        scores = style.product(jnp.matmul, q, k.mT) * (width // heads) ** -0.5
        shares = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
        mixed = style.product(jnp.matmul, shares, v).swapaxes(1, 2)
    return style.dense(mixed.reshape(x.shape), *own[2:])


def lstm_cell(gates: Array, cell: Array) -> tuple[Array, Array]:
    """The next hidden state and cell."""
    enter, keep, new, show = jnp.split(gates, 4, axis=1)
    cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(enter) * jnp.tanh(new)
    return jax.nn.sigmoid(show) * jnp.tanh(cell), cell


def _lstm(style: Style, x: Array, weights: Array, recurrent: Array, bias: Array) -> Array:
    def step(state: Any, driven: Array) -> tuple[Any, Array]:
        hidden, cell = state
        hidden, cell = lstm_cell(driven + style.product(jnp.matmul, hidden, recurrent), cell)
        return (hidden, cell), hidden

    start = jnp.zeros((len(x), len(recurrent)), x.dtype)
    driven = style.dense(x.swapaxes(0, 1), weights, bias)
    return lax.scan(step, (start, start), driven, unroll=style.lstm_unroll)[1].swapaxes(0, 1)
