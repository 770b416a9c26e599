"""The families of network beyond dense stacks, each at any size."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from xpnn.bench.layers import (
    Activation,
    Attention,
    BatchNorm,
    Conv,
    Dense,
    Embedding,
    Flatten,
    GlobalAvgPool,
    Layer,
    LayerNorm,
    Lstm,
    MaxPool,
    Positions,
    Residual,
    Shape,
    trace,
)

FASHION_IMAGE = (1, 28, 28)
CLASSES = 10
CHARACTERS = 65


@dataclass(frozen=True)
class Architecture:
    description: str
    sample_shape: Shape
    layers: tuple[Layer, ...]


def dashed(numbers: Sequence[int]) -> str:
    return "-".join(map(str, numbers))


def _conv_title(image: Shape, channels: Sequence[int], kernel: int) -> str:
    return f"{'x'.join(map(str, image))}, {kernel}x{kernel} kernels, channels {dashed(channels)}"


def dense_stack(widths: Sequence[int], activation: str, activate_output: bool) -> Architecture:
    layers = [one for pair in pairwise(widths) for one in (Dense(*pair), Activation(activation))]
    kept = layers if activate_output else layers[:-1]
    return Architecture(f"{dashed(widths)}, {activation}", (widths[0],), tuple(kept))


def convnet(
    image: Shape, channels: Sequence[int], kernel: int, hidden: int, activation: str = "relu"
) -> Architecture:
    """Unpadded convolutions, each with a 2x2 max pool, then two dense layers."""
    act = Activation(activation)
    layers: list[Layer] = []
    for inputs, outputs in pairwise((image[0], *channels)):
        layers += [Conv(inputs, outputs, kernel), act, MaxPool(2)]
    layers.append(Flatten())
    (features,), _ = trace(layers, image)
    layers += [Dense(features, hidden), act, Dense(hidden, CLASSES)]
    title = f"{_conv_title(image, channels, kernel)}, max pool, dense {hidden}, {activation}"
    return Architecture(title, image, tuple(layers))


def resnet(
    image: Shape, channels: Sequence[int], kernel: int = 3, activation: str = "relu"
) -> Architecture:
    """A stem, then a basic block at each width. Where the width changes, the image is halved."""

    def normed(inputs: int, outputs: int, size: int, stride: int = 1) -> tuple[Layer, ...]:
        return Conv(inputs, outputs, size, stride, size // 2, has_bias=False), BatchNorm(outputs)

    act = Activation(activation)
    layers = [*normed(image[0], channels[0], kernel), act]
    for inputs, outputs in pairwise((channels[0], *channels)):
        stride = 1 if inputs == outputs else 2
        main = (*normed(inputs, outputs, kernel, stride), act, *normed(outputs, outputs, kernel))
        layers += [Residual(main, () if stride == 1 else normed(inputs, outputs, 1, stride)), act]
    layers += [GlobalAvgPool(), Dense(channels[-1], CLASSES)]
    title = f"{_conv_title(image, channels, kernel)}, residual, batch norm, {activation}"
    return Architecture(title, image, tuple(layers))


def transformer(
    length: int, width: int, heads: int, blocks: int, activation: str = "gelu"
) -> Architecture:
    """Pre-norm blocks, with a feed-forward layer four times as wide."""
    norm = LayerNorm(width)
    block = (
        Residual((norm, Attention(width, heads))),
        Residual((norm, Dense(width, 4 * width), Activation(activation), Dense(4 * width, width))),
    )
    start = Embedding(CHARACTERS, width), Positions(length, width)
    title = f"length {length}, width {width}, heads {heads}, blocks {blocks}, {activation}"
    return Architecture(title, (length,), (*start, *block * blocks, norm, Dense(width, CHARACTERS)))


def lstm(length: int, width: int, size: int) -> Architecture:
    layers = Embedding(CHARACTERS, width), Lstm(width, size), Dense(size, CHARACTERS)
    return Architecture(f"length {length}, embedding {width}, LSTM {size}", (length,), layers)
