"""Layers as plain data, from which each contender builds its own model.

Images are (n, channels, height, width), and parameters have xpnn's order and layouts.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layer:
    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        return ()


@dataclass(frozen=True)
class Dense(Layer):
    inputs: int
    outputs: int

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        return (self.inputs, self.outputs), (self.outputs,)


@dataclass(frozen=True)
class Activation(Layer):
    name: str


@dataclass(frozen=True)
class Scale(Layer):
    """A gain for each feature. It stands for a layer that a user writes."""

    size: int

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        return ((self.size,),)


@dataclass(frozen=True)
class Conv(Layer):
    inputs: int
    outputs: int
    kernel: int
    stride: int = 1
    padding: int = 0
    has_bias: bool = True
    """False only before a batch norm, which cancels a bias."""

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        weights = self.outputs, self.inputs, self.kernel, self.kernel
        return (weights, (self.outputs,)) if self.has_bias else (weights,)


@dataclass(frozen=True)
class MaxPool(Layer):
    size: int


@dataclass(frozen=True)
class GlobalAvgPool(Layer):
    pass


@dataclass(frozen=True)
class Flatten(Layer):
    pass


@dataclass(frozen=True)
class Norm(Layer):
    size: int

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        return (self.size,), (self.size,)


class BatchNorm(Norm):
    """Of images, always by the batch's own statistics."""


class LayerNorm(Norm):
    pass


@dataclass(frozen=True)
class Table(Layer):
    rows: int
    width: int

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        return ((self.rows, self.width),)


class Embedding(Table):
    pass


class Positions(Table):
    pass


@dataclass(frozen=True)
class Attention(Layer):
    """Causal."""

    width: int
    heads: int

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        width = self.width
        return (width, 3 * width), (3 * width,), (width, width), (width,)


@dataclass(frozen=True)
class Lstm(Layer):
    inputs: int
    size: int

    @property
    def parameter_shapes(self) -> tuple[Shape, ...]:
        return (self.inputs, 4 * self.size), (self.size, 4 * self.size), (4 * self.size,)


@dataclass(frozen=True)
class Residual(Layer):
    layers: tuple[Layer, ...]
    shortcut: tuple[Layer, ...] = ()


NORM_EPSILON = 1e-5


def leaves(layers: Sequence[Layer]) -> Iterator[Layer]:
    """In the order of their parameters, with residual blocks opened."""
    for layer in layers:
        yield from leaves(layer.layers + layer.shortcut) if isinstance(layer, Residual) else [layer]


def owners(layers: Sequence[Layer]) -> list[Layer]:
    """The layers that have parameters."""
    return [layer for layer in leaves(layers) if layer.parameter_shapes]


def chain(
    layers: Sequence[Layer], make: Callable[[Layer], Callable[..., Any]], start: int = 0
) -> Callable[[Sequence[Any], Any], Any]:
    """The network as `forward(arrays, x)`, where `make(layer)` is `function(x, *its arrays)`."""
    steps = []
    for layer in layers:
        stop = start + _array_count([layer])
        function = _block(layer, make) if isinstance(layer, Residual) else make(layer)
        steps.append((function, start, stop))
        start = stop

    def forward(arrays: Sequence[Any], x: Any) -> Any:
        for function, first, last in steps:
            x = function(x, *arrays[first:last])
        return x

    return forward


def _block(block: Residual, make: Callable[[Layer], Callable[..., Any]]) -> Callable[..., Any]:
    main = chain(block.layers, make)
    skip = chain(block.shortcut, make, start=_array_count(block.layers))
    return lambda x, *arrays: main(arrays, x) + skip(arrays, x)


def _array_count(layers: Sequence[Layer]) -> int:
    return sum(len(layer.parameter_shapes) for layer in leaves(layers))


def trace(layers: Sequence[Layer], shape: Shape) -> tuple[Shape, int]:
    """A sample's shape after the layers, and the multiply-adds in their forward products."""
    total = 0
    for layer in layers:
        match layer:
            case Dense(inputs, outputs):
                shape = (*shape[:-1], outputs)
                total += math.prod(shape) * inputs
            case Conv(inputs, outputs, kernel, stride, padding):
                sides = [(side + 2 * padding - kernel) // stride + 1 for side in shape[1:]]
                shape = (outputs, *sides)
                total += math.prod(shape) * inputs * kernel**2
            case MaxPool(size):
                shape = (shape[0], shape[1] // size, shape[2] // size)
            case GlobalAvgPool():
                shape = shape[:1]
            case Flatten():
                shape = (math.prod(shape),)
            case Embedding(_, width):
                shape = (*shape, width)
            case Attention(width):
                total += math.prod(shape) * (4 * width + 2 * shape[0])
            case Lstm(inputs, size):
                shape = (shape[0], size)
                total += 4 * math.prod(shape) * (inputs + size)
            case Residual(main, shortcut):
                total += trace(shortcut, shape)[1]
                shape, inside = trace(main, shape)
                total += inside
    return shape, total
