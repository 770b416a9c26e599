"""Making images larger."""

import numpy as np

from xpnn.backend.depthwise import Depthwise
from xpnn.backend.ops import Ops
from xpnn.backend.views import Value, Window
from xpnn.checks import named
from xpnn.layers.base import Backward
from xpnn.layers.images import ImageLayer, channels_last, require_images, turned
from xpnn.layers.windows import Pair, brief, pair
from xpnn_kernels.formulas import arithmetic


def _box(factor: int) -> np.ndarray:
    return np.ones(factor)


def _triangle(factor: int) -> np.ndarray:
    taps = np.arange(2 * factor - factor % 2)
    return 1 - np.abs(taps - taps.mean()) / factor


_PROFILES = {"nearest": _box, "bilinear": _triangle}
"""Along one axis, how much of a pixel goes to each of the new pixels near it."""


def _coverage(side: int, factor: int) -> np.ndarray:
    """What the triangles add up to at each new pixel: one, but less near an edge."""
    centres = (np.arange(side * factor) + 0.5) / factor - 0.5
    return 1 - np.abs(centres - centres.clip(0, side - 1))


class Upsample2D(ImageLayer):
    """Multiply an image's height and width by `size`, a whole number or a pair (down, across).

    "nearest" repeats each pixel. "bilinear" interpolates between the pixels' centres, as PyTorch's
    Upsample does with align_corners=False.
    """

    def __init__(self, size: Pair, mode: str = "nearest") -> None:
        self.size = pair("size", size)
        named("mode", mode, _PROFILES)
        self.mode = mode

    def fixed_settings(self) -> tuple[object, ...]:
        return brief(self.size), self.mode

    def apply(self, ops: Ops, x: Value) -> tuple[Value, Backward]:
        """It is a transposed depthwise convolution, with a fixed kernel."""
        require_images(x)
        (count, channels, height, width), (down, across) = x.shape, pair("size", self.size)
        profile = named("mode", self.mode, _PROFILES)
        taps = np.outer(profile(down), profile(across))
        tall, wide = taps.shape
        window = Window((tall, wide), (down, across), ((tall - down) // 2, (wide - across) // 2))
        kernels = ops.constant(np.broadcast_to(taps[:, :, None], (tall, wide, channels)))
        no_bias, images = ops.zeros((1, channels)), channels_last(ops, x)
        y = ops.empty((count, height * down, width * across, channels))
        ops.emit(Depthwise(images, kernels, no_bias, window, y, is_transposed=True))
        gains = None
        if any(window.padding):
            coverage = np.outer(_coverage(height, down), _coverage(width, across))
            gains = ops.constant((1 / coverage).repeat(channels)[None])

        def evened(values: Value) -> Value:
            if gains is None:
                return values
            return ops.map(arithmetic.multiply, values.reshape(count, -1), gains).reshape(*y.shape)

        def backward(error: Value) -> Value:
            input_error = ops.empty(images.shape)
            ops.emit(Depthwise(evened(error), kernels, no_bias, window, input_error))
            return input_error

        return turned(ops, evened(y), backward)
