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


class Window(NamedTuple):
    """A rectangle that slides over an image. Each field is (down, across)."""

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int] = (0, 0)

    def places(self, height: int, width: int) -> tuple[int, int]:
        down, across = (
            (length + 2 * padding - size) // stride + 1
            for length, size, stride, padding in zip((height, width), *self, strict=True)
        )
        return down, across

    def patches(self, images: Value) -> Value:
        """(n, height, width, channels), already padded, as (n, down, across, *size, channels)."""
        count, height, width, channels = images.shape
        places = self._replace(padding=(0, 0)).places(height, width)
        image, row, col, channel = images.strides
        shape = (count, *places, *self.size, channels)
        strides = (image, row * self.stride[0], col * self.stride[1], row, col, channel)
        if isinstance(images, Tensor):
            return Tensor(images.buffer, shape, strides, images.offset, images.step_stride)
        return get_array_module(images).lib.stride_tricks.as_strided(images, shape, strides)
