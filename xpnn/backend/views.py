"""Other views of the same memory. Each works alike on a `Tensor` and on an array."""

from typing import Any, NamedTuple, TypeAlias

from xpnn.backend.arrays import Shape, get_array_module
from xpnn.backend.tensor import Tensor

Value: TypeAlias = Any
"""A `Tensor` while a step is being recorded, and an array when operations run at once."""


def as_matrix(value: Value) -> Value:
    """Every axis but the last becomes rows."""
    return value.reshape(-1, value.shape[-1])


def is_contiguous(value: Value) -> bool:
    return value.is_contiguous if isinstance(value, Tensor) else value.flags.c_contiguous


def memory_order(value: Value) -> Shape:
    """The axes from the outermost in memory to the innermost. Samples always come first."""
    axes = range(value.ndim)
    if is_contiguous(value):
        return tuple(axes)
    return 0, *sorted(axes[1:], key=lambda axis: -value.strides[axis])


def undo_transpose(value: Value, order: Shape) -> Value:
    return value.transpose(*sorted(range(len(order)), key=order.__getitem__))


def restrided(value: Value, shape: Shape, strides: Shape) -> Value:
    """From the same first element. The strides are in the units of `value.strides`."""
    if isinstance(value, Tensor):
        return Tensor(value.buffer, shape, strides, value.offset, value.step_stride)
    return get_array_module(value).lib.stride_tricks.as_strided(value, shape, strides)


def broadcast(value: Value, shape: Shape) -> Value:
    own = [step if size > 1 else 0 for size, step in zip(value.shape, value.strides, strict=True)]
    return restrided(value, shape, (*[0] * (len(shape) - value.ndim), *own))


class Window(NamedTuple):
    """A rectangle that slides over an image. Each field is (down, across)."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)
    """Above the image, and to its left."""
    dilation: tuple[int, int] = (1, 1)
    surplus: tuple[int, int] = (0, 0)
    """How much more padding follows the image than precedes it. It may be negative."""

    @property
    def span(self) -> tuple[int, int]:
        """From its first tap to its last, in pixels."""
        (tall, wide), (down, across) = self.size, self.dilation
        return (tall - 1) * down + 1, (wide - 1) * across + 1

    def padded_shape(self, shape: Shape) -> Shape:
        """Of (n, height, width, channels)."""
        axes = zip(shape[1:3], self.padding, self.surplus, strict=True)
        return shape[0], *(side + 2 * before + more for side, before, more in axes), shape[3]

    def inside(self, padded: Value) -> Value:
        """The images, without the padding that they have."""
        axes = zip(padded.shape[1:3], self.padding, self.surplus, strict=True)
        rows, cols = (slice(before, side - before - more) for side, before, more in axes)
        return padded[:, rows, cols]

    def places(self, height: int, width: int) -> tuple[int, int]:
        sides = self.padded_shape((1, height, width, 1))[1:3]
        axes = zip(sides, self.span, self.stride, strict=True)
        down, across = ((side - span) // stride + 1 for side, span, stride in axes)
        return down, across

    def patches(self, images: Value) -> Value:
        """(n, height, width, channels), already padded, as (n, down, across, *size, channels)."""
        count, height, width, channels = images.shape
        places = self._replace(padding=(0, 0), surplus=(0, 0)).places(height, width)
        image, row, col, channel = images.strides
        steps = row * self.stride[0], col * self.stride[1]
        taps = row * self.dilation[0], col * self.dilation[1]
        shape = (count, *places, *self.size, channels)
        return restrided(images, shape, (image, *steps, *taps, channel))
