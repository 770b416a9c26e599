"""The operations of a convolution in which each channel has its own kernel.

Images are contiguous (n, height, width, channels), and kernels (tall, wide, channels).
"""

import math
from dataclasses import dataclass

import numpy as np

from xpnn.backend.arrays import get_array_module
from xpnn.backend.operations import Operation, Resolve
from xpnn.backend.spatial import padded_patches, padded_zeros
from xpnn.backend.views import Value, Window


@dataclass(eq=False)
class Depthwise(Operation):
    """Each output is the bias, plus the sum over its window of pixel times tap.

    If `is_transposed`, the window slides over `out`, and `source` has a value for each of its
    places, which is spread by the taps. That is the gradient of the images.
    """

    source: Value
    kernels: Value
    bias: Value
    window: Window
    out: Value
    is_transposed: bool = False

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.source, self.kernels, self.bias

    @property
    def work(self) -> int:
        places = self.source if self.is_transposed else self.out
        return 4 * places.size * math.prod(self.window.size)

    def reference(self, array: Resolve) -> None:
        source, kernels, out = array(self.source), array(self.kernels), array(self.out)
        if self.is_transposed:
            padded, totals = padded_zeros(self.window, out)
            patches = self.window.patches(padded)
            for row, col in np.ndindex(self.window.size):
                patches[:, :, :, row, col] += source * kernels[row, col]
        else:
            patches = padded_patches(self.window, source)
            totals = get_array_module(out).zeros(out.shape, np.float64)
            for row, col in np.ndindex(self.window.size):
                totals += patches[:, :, :, row, col] * kernels[row, col]
        out[...] = totals + array(self.bias)


@dataclass(eq=False)
class DepthwiseGradient(Operation):
    """Each image's gradient of the kernels, as (n, tall, wide, channels)."""

    images: Value
    error: Value
    window: Window
    out: Value

    @property
    def reads(self) -> tuple[Value, ...]:
        return self.images, self.error

    @property
    def work(self) -> int:
        return 4 * self.error.size * math.prod(self.window.size)

    def reference(self, array: Resolve) -> None:
        patches, error = padded_patches(self.window, array(self.images)), array(self.error)
        for row, col in np.ndindex(self.window.size):
            terms = patches[:, :, :, row, col] * error
            array(self.out)[:, row, col] = terms.sum(axis=(1, 2), dtype=np.float64)
