"""Dropout from a hash of position and key: no mask is stored, and no thread holds random state."""

from functools import cache

import numpy as np

from xpnn_kernels.formulas import Formula, Values


def scramble(bits: Values) -> Values:
    """MurmurHash3's finaliser: a one-to-one mixing of uint32s."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def _draw(column: Values, row: Values, key: Values) -> Values:
    return scramble(scramble(row ^ key) + column * 0x9E3779B9)


@cache
def uniform(dtype: np.dtype) -> Formula:
    def noise(column: Values, row: Values, key: Values) -> Values:
        """Between 0 and 1, and neither. Every step is exact in float32, so all devices agree."""
        return ((_draw(column, row, key) >> 9).astype(dtype) + 0.5) * 2.0**-23

    return noise


def dropout(
    x: Values, column: Values, row: Values, key: Values, threshold: Values, gain: Values
) -> Values:
    """Zero an element where its hash is under `threshold`, and scale the rest by `gain`."""
    return x * np.where(_draw(column, row, key) >= threshold, gain, 0)  # a dropped NaN stays NaN
