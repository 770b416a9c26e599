"""Dropout from a hash of position and key: no mask is stored, and no thread holds random state."""

import numpy as np

from xpnn_kernels.formulas import Values


def scramble(bits: Values) -> Values:
    """MurmurHash3's finaliser: a one-to-one mixing of uint32s."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def dropout(
    x: Values, column: Values, row: Values, key: Values, threshold: Values, gain: Values
) -> Values:
    """Zero an element where its hash is under `threshold`, and scale the rest by `gain`."""
    draw = scramble(scramble(row ^ key) + column * 0x9E3779B9)
    return x * np.where(draw >= threshold, gain, 0)  # a dropped NaN is still NaN
