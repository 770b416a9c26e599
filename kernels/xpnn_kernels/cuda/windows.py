"""Routines on the patches of images.

Each matrix has a row an image, laid out as (height, width, channels). A `Slide` is a patch's
geometry along one axis of the image: (length, places, size, stride, padding, dilation).
"""

import math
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
def _under(place: int, slide: Slide) -> range:
    """The pixels in an undilated patch, which leaves out the padding."""
    length, _, size, stride, padding, _ = slide
    first = place * stride - padding
    return range(max(first, 0), min(first + size, length))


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
        for row in own_rows(window):
            result, excess = real(-math.inf) if takes_max else real(0), real(0)
            for y in _under(i, down):
                for x in _under(j, across):
                    value = load(images, row, (y * across[0] + x) * channels + channel)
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
                    if wins:
                        for rival_y in _under(i, down):
                            for rival_x in _under(j, across):
                                rival = (rival_y * across[0] + rival_x) * channels + channel
                                if rival < col:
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
