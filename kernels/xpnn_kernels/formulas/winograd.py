"""Winograd's F(2x2, 3x3), from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".

With each matrix applied along both axes, a 4x4 tile and a 3x3 kernel give the 2x2 outputs
OUTPUTS(INPUTS(tile) * KERNELS(kernel)). That is 16 multiplications in place of 36.
"""

import numpy as np

INPUTS = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]])
KERNELS = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
OUTPUTS = np.array([[1, 1, 1, 0], [0, 1, -1, -1]])
PLANES = 16


def along_both_axes(change: np.ndarray) -> np.ndarray:
    """The matrix that does so to a square laid out as one column."""
    return np.kron(change, change)
