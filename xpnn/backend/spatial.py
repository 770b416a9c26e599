"""Operations on windows of images, which are contiguous (n, height, width, channels)."""

import math
from dataclasses import dataclass

import numpy as np

from xpnn.backend.arrays import Array, get_array_module
from xpnn.backend.operations import Operation, Product, Resolve
from xpnn.backend.views import Value, Window


@dataclass(eq=False)
class PatchMatmul(Product):
    """out = a @ b + bias, where a has six axes of any strides: three of rows, three of depth.

    With a as `Window.patches` this is a convolution, and with its halves swapped, the gradient of
    a convolution's weights.
    """

    @property
    def depth(self) -> int:
        return math.prod(self.a.shape[3:])

    def matrix(self, array: Resolve) -> Array:
        return array(self.a).reshape(-1, self.depth)


def padded_zeros(window: Window, images: Array) -> tuple[Array, Array]:
    """Float64 zeros with room for such images and their padding, and the images' part of them."""
    padded = get_array_module(images).zeros(window.padded_shape(images.shape), np.float64)
    return padded, window.inside(padded)


def padded_patches(window: Window, images: Array, fill: float = 0) -> Array:
    """As `Window.patches`, of images that are not yet padded."""
    if (shape := window.padded_shape(images.shape)) == images.shape:
        return window.patches(images)
    padded = get_array_module(images).full(shape, fill, images.dtype)
    window.inside(padded)[...] = images
    return window.patches(padded)


def _add_patches(window: Window, patches: Array, out: Array) -> None:
    """Set each pixel to the sum of its places in the patches."""
    padded, inside = padded_zeros(window, out)
    places = window.patches(padded)
    if math.prod(places.shape[1:3]) < math.prod(window.size):  # loop over whichever are fewer
        places, patches = (one.transpose(0, 3, 4, 1, 2, 5) for one in (places, patches))
    for row, col in np.ndindex(places.shape[3:5]):
        places[:, :, :, row, col] += patches[:, :, :, row, col]
    out[...] = inside


@dataclass(eq=False)
class FoldMatmul(Operation):
    """Each row of a @ b is a patch; add it to its place in the images `out`, which start at zero.

    This is the gradient of a convolution's input.
    """

    a: Value
    b: Value
    window: Window
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.a, self.b

    @property
    def work(self) -> int:
        return self.a.size * self.b.shape[1]

    def reference(self, array: Resolve) -> None:
        count, height, width, channels = self.out.shape
        shape = (count, *self.window.places(height, width), *self.window.size, channels)
        _add_patches(self.window, (array(self.a) @ array(self.b)).reshape(shape), array(self.out))


@dataclass(eq=False)
class Pool(Operation):
    """The largest value, or else the mean, of each channel in each window.

    Padding is never the largest, and counts as zeros in a mean. Every window must hold a pixel.
    """

    images: Value
    window: Window
    takes_max: bool
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return (self.images,)

    def patches(self, array: Resolve) -> Array:
        return padded_patches(self.window, array(self.images), -np.inf if self.takes_max else 0)

    def reference(self, array: Resolve) -> None:
        patches = self.patches(array)
        if self.takes_max:
            array(self.out)[...] = patches.max(axis=(3, 4))
        else:
            array(self.out)[...] = patches.mean(axis=(3, 4), dtype=np.float64)


@dataclass(eq=False)
class Unpool(Operation):
    """The gradient of a pool's images. A maximum's error goes to the first pixel that has it."""

    pool: Pool
    error: Value
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        pool = self.pool
        return (self.error, pool.images, pool.out) if pool.takes_max else (self.error,)

    def reference(self, array: Resolve) -> None:
        window, error = self.pool.window, array(self.error)[:, :, :, None]
        xp, area = get_array_module(error), math.prod(window.size)
        shape = (*error.shape[:3], *window.size, error.shape[-1])
        if self.pool.takes_max:
            patches = self.pool.patches(array).reshape(*shape[:3], area, -1)
            winner = patches.argmax(axis=3)[:, :, :, None]
            spread = xp.where(winner == xp.arange(area)[:, None], error, 0).reshape(shape)
        else:
            spread = xp.broadcast_to(error[:, :, :, None] / area, shape)
        _add_patches(window, spread, array(self.out))


@dataclass(eq=False)
class Reframe(Operation):
    """Shift and mirror each image in its own way. The images may have any strides.

    `down` and `across` have a row an image: a start, and a step of 1 or -1. Along that axis, pixel
    i of `out` is the image's pixel start + step * i, or zero if it has none.
    """

    images: Value
    down: Value
    across: Value
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.images, self.down, self.across

    def reference(self, array: Resolve) -> None:
        images, out = array(self.images), array(self.out)
        xp, (count, height, width, _) = get_array_module(out), images.shape
        rows, cols = (
            (frames[:, :1] + frames[:, 1:] * xp.arange(length)).astype(np.int64)
            for frames, length in zip(map(array, self.reads[1:]), out.shape[1:3], strict=True)
        )
        rows, cols = rows[:, :, None], cols[:, None]
        is_inside = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
        picked = images[xp.arange(count)[:, None, None], rows % height, cols % width]
        out[...] = xp.where(is_inside[..., None], picked, 0)
