"""Winograd's F(4x4, 3x3), from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks".

With each matrix applied along both axes, a 6x6 tile and a 3x3 kernel give the 4x4 outputs
OUTPUTS(INPUTS(tile) * KERNELS(kernel)). That is 36 multiplications in place of 144.

The matrices evaluate and interpolate polynomials at five points and infinity. These points keep the
rounding error within three times that of the plain sum; 0, 1 and 2 would double it.
"""

import numpy as np

_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
SIDE = len(_POINTS) + 1
STEP = SIDE - 2
PLANES = SIDE * SIDE


def _evaluation(terms: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OTHERS = [np.delete(_POINTS, index) for index in range(len(_POINTS))]
# Each row is the polynomial that is zero at every point but its own.
INPUTS = np.array([[*np.poly(roots)[::-1], 0][:SIDE] for roots in (*_OTHERS, _POINTS)])
KERNELS = _evaluation(3) / np.diag(INPUTS @ _evaluation(SIDE).T)[:, None]
OUTPUTS = _evaluation(STEP).T

PAIRS = np.eye(SIDE)
"""The sum and difference for each point and its negative. Factored out, it saves many additions."""
PAIRS[1:-1, 1:-1] = np.kron(np.eye(2), [[1, 1], [1, -1]])


def along_both_axes(change: np.ndarray) -> np.ndarray:
    """The matrix that does so to a square laid out as one column."""
    return np.kron(change, change)
