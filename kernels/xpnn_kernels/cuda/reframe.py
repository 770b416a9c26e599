"""Shifting and mirroring each image of a batch in its own way."""

from typing import Any

from numpy import int64

from xpnn_kernels.cuda.blocks import Matrix, Window, load, own_cols, own_rows, store
from xpnn_kernels.cuda.compiler import routine
from xpnn_kernels.cuda.windows import position


@routine
def reframe(
    window: Window,
    shared: Any,
    real: Any,
    sizes: tuple[int, int, int],
    strides: tuple[int, int, int],
    out_width: int,
    images: Matrix,
    down: Matrix,
    across: Matrix,
    out: Matrix,
) -> None:
    """A row of `down` or `across` holds an image's start and step. Outside an image is zero.

    `sizes` and `strides` are those of an image's height, width and channels.
    """
    for col in own_cols(window):
        i, j, channel = position(col, out_width, sizes[2])
        for row in own_rows(window):
            y: Any = int64(load(down, row, 0)) + i * int64(load(down, row, 1))
            x = int64(load(across, row, 0)) + j * int64(load(across, row, 1))
            value = real(0)
            if (y >= 0) & (y < sizes[0]) & (x >= 0) & (x < sizes[1]):
                value = load(images, row, y * strides[0] + x * strides[1] + channel * strides[2])
            store(out, row, col, value)
