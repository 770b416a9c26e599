"""The plain operations that join the others."""

import numpy as np

from xpnn_kernels.formulas import Values


def copy(x: Values) -> Values:
    return x


def add(x: Values, y: Values) -> Values:
    return x + y


def multiply(x: Values, y: Values) -> Values:
    return x * y


def nan_unless_finite(x: Values) -> Values:
    """Zero for a row of finite numbers."""
    return np.sum(x * 0, axis=-1, keepdims=True)
