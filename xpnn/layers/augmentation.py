"""Random crops and flips, drawn for each image at each step of training."""

import numpy as np

from xpnn.backend.operations import Lookup
from xpnn.backend.ops import Ops
from xpnn.backend.spatial import Reframe
from xpnn.backend.views import Value
from xpnn.checks import switch
from xpnn.layers.base import Backward
from xpnn.layers.images import ImageLayer, require_images, turned
from xpnn.layers.windows import Pair, brief, pair
from xpnn_kernels.formulas import arithmetic
from xpnn_kernels.formulas.dropout import uniform

Frames = list[tuple[int, int]]
"""The choices along one axis. Each is a start and a step, as `Reframe` takes them."""


def _drawn(ops: Ops, frames: Frames, count: int) -> Value:
    """A row for each of `count` images: one of the frames, then the frame that undoes it."""
    table = np.array([(start, step, -start * step, step) for start, step in frames])
    if len(frames) == 1:
        return ops.constant(table.repeat(count, axis=0))
    per_row = ops.row_numbers(count), ops.random_key()
    noise = ops.map(uniform(ops.dtype), ops.scalar(0, np.uint32), per_row=per_row)
    choices = ops.map(arithmetic.multiply, noise, per_row=[ops.scalar(len(frames))])
    drawn = ops.empty((count, 4))
    ops.emit(Lookup(ops.constant(table), choices, drawn))
    return drawn


def _reframed(
    ops: Ops, x: Value, down: Frames, across: Frames, size: tuple[int, int]
) -> tuple[Value, Backward]:
    if down == across == [(0, 1)] and size == x.shape[2:]:
        return x, lambda error: error
    images, (count, channels) = x.transpose(0, 2, 3, 1), x.shape[:2]
    rows, cols = _drawn(ops, down, count), _drawn(ops, across, count)
    y = ops.empty((count, *size, channels))
    ops.emit(Reframe(images, rows[:, :2], cols[:, :2], y))

    def backward(error: Value) -> Value:
        input_error = ops.empty(images.shape)
        ops.emit(Reframe(error, rows[:, 2:], cols[:, 2:], input_error))
        return input_error

    return turned(ops, y, backward)


class RandomCrop(ImageLayer):
    """In training, put `padding` zeros round each image, and cut out `size` at a random place.

    Prediction cuts out the middle, so RandomCrop(32, padding=4) then leaves a 32x32 image as it is.
    Each setting is a number or a pair (down, across). The targets are not cropped.
    """

    def __init__(self, size: Pair, padding: Pair = 0) -> None:
        self.size, self.padding = pair("size", size), pair("padding", padding, least=0)

    def fixed_settings(self) -> tuple[object, ...]:
        return brief(self.size), brief(self.padding)

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        require_images(x)
        size, padding = pair("size", self.size), pair("padding", self.padding, least=0)
        down, across = (
            [(start, 1) for start in range(-edge, side + edge - kept + 1)]
            for side, kept, edge in zip(x.shape[2:], size, padding, strict=True)
        )
        if not (down and across):
            padded = f" with a padding of {padding}" if any(padding) else ""
            raise ValueError(f"the crop, {size}, is larger than the image, {x.shape[2:]}{padded}")
        if not ops.training:
            down, across = ([frames[(len(frames) - 1) // 2]] for frames in (down, across))
        return _reframed(ops, x, down, across, size)


class RandomFlip(ImageLayer):
    """In training, mirror each image with probability one half, in each direction that is on.

    `horizontal` swaps left and right, and `vertical` top and bottom. Prediction changes nothing.
    The targets are not flipped.
    """

    def __init__(self, horizontal: bool = True, vertical: bool = False) -> None:
        self.horizontal = switch("horizontal", horizontal)
        self.vertical = switch("vertical", vertical)

    def fixed_settings(self) -> tuple[object, ...]:
        return self.horizontal, self.vertical

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        require_images(x)
        down, across = (
            [(0, 1), (side - 1, -1)] if flips and ops.training else [(0, 1)]
            for side, flips in zip(x.shape[2:], (self.vertical, self.horizontal), strict=True)
        )
        return _reframed(ops, x, down, across, x.shape[2:])
