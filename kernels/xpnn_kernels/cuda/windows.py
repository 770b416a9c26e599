"""Routines on the patches of images.

Each matrix has a row an image, laid out as (height, width, channels). A `Slide` is a patch's
course along one axis of the image: (length, places, size, stride, padding, dilation).
"""

from typing import Any, TypeAlias

from xpnn_kernels.cuda.blocks import (
    Matrix,
    Window,
    add,
    divided,
    load,
    maximum,
    own_cols,
    own_rows,
    store,
)
from xpnn_kernels.cuda.compiler import routine

Slide: TypeAlias = tuple[int, int, int, int, int, int]


@routine
def position(col: int, width: int, channels: int) -> tuple[int, int, int]:
    pixel, channel = divided(col, channels)
    y, x = divided(pixel, width)
    return y, x, channel


@routine
def covering(pixel: int, slide: Slide) -> range:
    """The places from which the patch spans this pixel."""
    _, places, size, stride, padding, dilation = slide
    first, _ = divided(max(pixel + padding - (size - 1) * dilation - 1 + stride, 0), stride)
    last, _ = divided(pixel + padding, stride)
    return range(first, min(last + 1, places))


@routine
def tap_over(pixel: int, place: int, slide: Slide) -> tuple[int, bool]:
    """For a patch that spans the pixel: the tap over it, and whether any is."""
    tap, miss = divided(pixel + slide[4] - place * slide[3], slide[5])
    return tap, miss == 0


@routine
def _pixel(i: int, j: int, y: int, x: int, down: Slide, across: Slide) -> int:
    """Which of the image's pixels lies at (y, x) in the patch at (i, j), with no padding."""
    return (i * down[3] + y) * across[0] + j * across[3] + x


@routine
def pool(
    window: Window,
    shared: Any,
    real: Any,
    down: Slide,
    across: Slide,
    channels: int,
    takes_max: bool,
    images: Matrix,
    out: Matrix,
) -> None:
    """The largest value, or else the mean, of each channel in each patch."""
    for col in own_cols(window):
        i, j, channel = position(col, across[1], channels)
        corner = _pixel(i, j, 0, 0, down, across) * channels + channel
        for row in own_rows(window):
            result = load(images, row, corner) if takes_max else real(0)
            excess = real(0)
            for y in range(down[2]):
                for x in range(across[2]):
                    value = load(images, row, corner + (y * across[0] + x) * channels)
                    if takes_max:
                        result = maximum(result, value)
                    else:
                        result, excess = add(real, result, excess, value)
            store(out, row, col, result if takes_max else result / real(down[2] * across[2]))


@routine
def unpool_mean(
    window: Window,
    shared: Any,
    real: Any,
    down: Slide,
    across: Slide,
    channels: int,
    error: Matrix,
    out: Matrix,
) -> None:
    """Each pixel gets its share of the error of every patch that it is in."""
    for col in own_cols(window):
        y, x, channel = position(col, across[0], channels)
        for row in own_rows(window):
            total = excess = real(0)
            for i in covering(y, down):
                for j in covering(x, across):
                    term = load(error, row, (i * across[1] + j) * channels + channel)
                    total, excess = add(real, total, excess, term)
            store(out, row, col, total / real(down[2] * across[2]))


@routine
def _is_same(a: Any, b: Any) -> bool:
    """A maximum of NaN came from a pixel of NaN."""
    return (a == b) | ((a != a) & (b != b))


@routine
def unpool_max(
    window: Window,
    shared: Any,
    real: Any,
    down: Slide,
    across: Slide,
    channels: int,
    error: Matrix,
    images: Matrix,
    pooled: Matrix,
    out: Matrix,
) -> None:
    """Each pixel gets the error of every patch in which it is the first to reach the maximum."""
    for col in own_cols(window):
        y, x, channel = position(col, across[0], channels)
        for row in own_rows(window):
            total, excess, value = real(0), real(0), load(images, row, col)
            for i in covering(y, down):
                for j in covering(x, across):
                    patch = (i * across[1] + j) * channels + channel
                    wins = _is_same(value, load(pooled, row, patch))
                    before = (y - i * down[3]) * across[2] + x - j * across[3]
                    for earlier in range(before if wins else 0):
                        rival_y, rival_x = divided(earlier, across[2])
                        rival = _pixel(i, j, rival_y, rival_x, down, across) * channels + channel
                        wins &= not _is_same(value, load(images, row, rival))
                    if wins:
                        total, excess = add(real, total, excess, load(error, row, patch))
            store(out, row, col, total)


@routine
def fold(
    window: Window,
    shared: Any,
    real: Any,
    down: Slide,
    across: Slide,
    channels: int,
    patches: Matrix,
    out: Matrix,
) -> None:
    """Each pixel is the sum of its places in the patches: (down, across, *size, channels)."""
    for col in own_cols(window):
        y, x, channel = position(col, across[0], channels)
        for row in own_rows(window):
            total = real(0)
            for i in covering(y, down):
                tap_y, is_level = tap_over(y, i, down)
                for j in covering(x, across):
                    tap_x, is_within = tap_over(x, j, across)
                    if is_level & is_within:
                        place = ((i * across[1] + j) * down[2] + tap_y) * across[2] + tap_x
                        total += load(patches, row, place * channels + channel)
            store(out, row, col, total)
