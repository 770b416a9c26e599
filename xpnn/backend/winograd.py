"""The operations of a 3x3 convolution by tiles, on contiguous (n, height, width, channels).

A padding may be negative, which crops.
"""

from dataclasses import dataclass

import numpy as np

from xpnn.backend.operations import BatchedMatmul, Operation, Resolve
from xpnn.backend.views import Value, Window
from xpnn_kernels.formulas.winograd import INPUTS, OUTPUTS, PLANES, STEP, along_both_axes


def tile_grid(outputs: Value) -> tuple[int, int]:
    """How many tiles cover an image, down and across."""
    return -(-outputs.shape[1] // STEP), -(-outputs.shape[2] // STEP)


def _planes(
    images: np.ndarray, change: np.ndarray, padding: tuple[int, int], grid: tuple[int, int]
) -> np.ndarray:
    """As (plane, tile, channel)."""
    side, (top, left) = change.shape[1], padding
    room = [(0, 0), *[(max(edge, 0), side + abs(edge)) for edge in padding], (0, 0)]
    padded = np.pad(images, room)[:, max(-top, 0) :, max(-left, 0) :]
    tiles = Window((side, side), (STEP, STEP)).patches(padded)[:, : grid[0], : grid[1]]
    columns = tiles.reshape(-1, side * side, images.shape[-1])
    return (along_both_axes(change).astype(images.dtype) @ columns).transpose(1, 0, 2)


@dataclass(eq=False)
class Winograd(Operation):
    """The convolution, given its changed kernels as (plane, channel, filter)."""

    images: Value
    kernels: Value
    bias: Value | None
    padding: tuple[int, int]
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.images, self.kernels, *(() if self.bias is None else (self.bias,))

    @property
    def work(self) -> int:
        return self.out.size * self.images.shape[-1] * PLANES // STEP**2

    def reference(self, array: Resolve) -> None:
        (count, height, width, filters), grid = self.out.shape, tile_grid(self.out)
        planes = _planes(array(self.images), INPUTS, self.padding, grid) @ array(self.kernels)
        tiles = along_both_axes(OUTPUTS).astype(planes.dtype) @ planes.transpose(1, 0, 2)
        pixels = tiles.reshape(count, *grid, STEP, STEP, filters).transpose(0, 1, 3, 2, 4, 5)
        images = pixels.reshape(count, STEP * grid[0], -1, filters)[:, :height, :width]
        array(self.out)[...] = images if self.bias is None else images + array(self.bias)


@dataclass(eq=False)
class WinogradGradient(Operation):
    """The gradient of `Winograd`'s changed kernels."""

    images: Value
    error: Value
    padding: tuple[int, int]
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.images, self.error

    @property
    def work(self) -> int:
        return self.error.size * self.images.shape[-1] * PLANES // STEP**2

    def reference(self, array: Resolve) -> None:
        grid = tile_grid(self.error)
        inputs = _planes(array(self.images), INPUTS, self.padding, grid)
        errors = _planes(array(self.error), OUTPUTS.T, (0, 0), grid)
        BatchedMatmul(inputs.transpose(0, 2, 1), errors, None, array(self.out)).reference(
            np.asarray
        )
