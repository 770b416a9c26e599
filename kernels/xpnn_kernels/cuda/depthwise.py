"""Convolving each channel with a kernel of its own. Images and slides are as in `windows`.

Neighbouring threads take neighbouring channels. `kernels` has a row a tap, and a column a channel.
"""

from typing import Any

from xpnn_kernels.cuda.blocks import Matrix, Window, add, load, own_cols, own_rows, store
from xpnn_kernels.cuda.compiler import routine
from xpnn_kernels.cuda.windows import Slide, covering, position, tap_over


@routine
def _pixel_under(place: int, tap: int, slide: Slide) -> tuple[int, bool]:
    """And whether it is in the image, and not in its padding."""
    length, _, _, stride, padding, dilation = slide
    pixel = place * stride + tap * dilation - padding
    return pixel, (pixel >= 0) & (pixel < length)


@routine
def convolve(
    window: Window,
    shared: Any,
    real: Any,
    down: Slide,
    across: Slide,
    channels: int,
    kernels: Matrix,
    bias: Matrix,
    images: Matrix,
    out: Matrix,
) -> None:
    """Each output is the bias, plus the sum over its patch of pixel times tap."""
    for col in own_cols(window):
        i, j, channel = position(col, across[1], channels)
        for row in own_rows(window):
            total = load(bias, 0, channel)
            for tap_y in range(down[2]):
                y, is_level = _pixel_under(i, tap_y, down)
                for tap_x in range(across[2]):
                    x, is_within = _pixel_under(j, tap_x, across)
                    if is_level & is_within:
                        value = load(images, row, (y * across[0] + x) * channels + channel)
                        total += value * load(kernels, tap_y * across[2] + tap_x, channel)
            store(out, row, col, total)


@routine
def transposed(
    window: Window,
    shared: Any,
    real: Any,
    down: Slide,
    across: Slide,
    channels: int,
    kernels: Matrix,
    bias: Matrix,
    places: Matrix,
    out: Matrix,
) -> None:
    """Each pixel is the bias, plus the sum over the patches that hold it of value times tap."""
    for col in own_cols(window):
        y, x, channel = position(col, across[0], channels)
        for row in own_rows(window):
            total = load(bias, 0, channel)
            for i in covering(y, down):
                tap_y, is_level = tap_over(y, i, down)
                for j in covering(x, across):
                    tap_x, is_within = tap_over(x, j, across)
                    if is_level & is_within:
                        value = load(places, row, (i * across[1] + j) * channels + channel)
                        total += value * load(kernels, tap_y * across[2] + tap_x, channel)
            store(out, row, col, total)


@routine
def gradient(
    window: Window,
    shared: Any,
    real: Any,
    down: Slide,
    across: Slide,
    channels: int,
    images: Matrix,
    error: Matrix,
    out: Matrix,
) -> None:
    """A row of `out` is one image's gradient of the kernels: (tall, wide, channels)."""
    for col in own_cols(window):
        tap_y, tap_x, channel = position(col, across[2], channels)
        for row in own_rows(window):
            total = excess = real(0)
            for i in range(down[1]):
                y, is_level = _pixel_under(i, tap_y, down)
                for j in range(across[1]):
                    x, is_within = _pixel_under(j, tap_x, across)
                    if is_level & is_within:
                        value = load(images, row, (y * across[0] + x) * channels + channel)
                        term = value * load(error, row, (i * across[1] + j) * channels + channel)
                        total, excess = add(real, total, excess, term)
            store(out, row, col, total)
