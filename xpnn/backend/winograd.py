"""The operations of a 3x3 convolution by tiles, on contiguous (n, height, width, channels).

A padding may be negative, which crops.
"""

from dataclasses import dataclass

import numpy as np

from xpnn.backend.operations import BatchedMatmul, Operation, Resolve
from xpnn.backend.views import Value
from xpnn_kernels.formulas.winograd import INPUTS, OUTPUTS, PLANES, STEP, along_both_axes


def _tile_starts(side: int, dilation: int) -> np.ndarray:
    """Along one axis. A dilated tile's pixels lie apart, and the next tiles take those between."""
    pixels = np.arange(side)
    return pixels[pixels % (STEP * dilation) < dilation]


def tile_grid(outputs: Value, dilation: tuple[int, int]) -> tuple[int, int]:
    """How many tiles cover an image, down and across."""
    down, across = map(len, map(_tile_starts, outputs.shape[1:3], dilation))
    return down, across


def _tile_pixels(outputs: Value, dilation: tuple[int, int], side: int) -> tuple[np.ndarray, ...]:
    """The rows and the columns of each tile's pixels, to index as (down, across, side, side)."""
    rows, cols = (
        _tile_starts(length, gap)[:, None] + gap * np.arange(side)
        for length, gap in zip(outputs.shape[1:3], dilation, strict=True)
    )
    return rows[:, None, :, None], cols[:, None]


def _planes(
    images: np.ndarray,
    change: np.ndarray,
    padding: tuple[int, int],
    outputs: Value,
    dilation: tuple[int, int],
) -> np.ndarray:
    """As (plane, tile, channel)."""
    side, (_, height, width, channels) = change.shape[1], images.shape
    rows, cols = map(np.subtract, _tile_pixels(outputs, dilation, side), padding)
    bordered = np.pad(images, [(0, 0), (0, 1), (0, 1), (0, 0)])  # its last row and column are zero
    tiles = bordered[:, rows.clip(-1, height), cols.clip(-1, width)]
    columns = tiles.reshape(-1, side * side, channels)
    return (along_both_axes(change).astype(images.dtype) @ columns).transpose(1, 0, 2)


@dataclass(eq=False)
class Winograd(Operation):
    """The convolution, given its changed kernels as (plane, channel, filter)."""

    images: Value
    kernels: Value
    bias: Value | None
    padding: tuple[int, int]
    out: Value
    dilation: tuple[int, int] = (1, 1)

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.images, self.kernels, *(() if self.bias is None else (self.bias,))

    @property
    def work(self) -> int:
        return self.out.size * self.images.shape[-1] * PLANES // STEP**2

    def reference(self, array: Resolve) -> None:
        count, height, width, filters = self.out.shape
        inputs = _planes(array(self.images), INPUTS, self.padding, self.out, self.dilation)
        planes = inputs @ array(self.kernels)
        tiles = along_both_axes(OUTPUTS).astype(planes.dtype) @ planes.transpose(1, 0, 2)
        rows, cols = _tile_pixels(self.out, self.dilation, STEP)
        covered = np.empty((count, rows.max() + 1, cols.max() + 1, filters), tiles.dtype)
        covered[:, rows, cols] = tiles.reshape(count, len(rows), len(cols), STEP, STEP, filters)
        images = covered[:, :height, :width]
        array(self.out)[...] = images if self.bias is None else images + array(self.bias)


@dataclass(eq=False)
class WinogradGradient(Operation):
    """The gradient of `Winograd`'s changed kernels."""

    images: Value
    error: Value
    padding: tuple[int, int]
    out: Value
    dilation: tuple[int, int] = (1, 1)

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.images, self.error

    @property
    def work(self) -> int:
        return self.error.size * self.images.shape[-1] * PLANES // STEP**2

    def reference(self, array: Resolve) -> None:
        inputs = _planes(array(self.images), INPUTS, self.padding, self.error, self.dilation)
        errors = _planes(array(self.error), OUTPUTS.T, (0, 0), self.error, self.dilation)
        BatchedMatmul(inputs.transpose(0, 2, 1), errors, None, array(self.out)).reference(
            np.asarray
        )
