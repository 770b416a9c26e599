"""What traced code needs beyond the other formulas. A truth is the number 0 or 1."""

from collections.abc import Callable

import numpy as np

from xpnn_kernels.formulas import Formula, Values


def as_number(comparison: Callable[[Values, Values], Values]) -> Formula:
    def compared(a: Values, b: Values) -> Values:
        return comparison(a, b).astype((b if type(a) is float else a).dtype)

    return compared


def where(condition: Values, a: Values, b: Values) -> Values:
    if type(a) is type(b) is float:  # neither has a dtype
        a = a + 0 * condition
    return np.where(condition > 0, a, b)


def erfc(x: Values) -> Values:
    from scipy.special import erfc  # slow to import

    return erfc(x)


def logaddexp(a: Values, b: Values) -> Values:
    gap = np.where(a == b, 0, np.abs(a - b))  # two equal infinities have no difference
    return np.maximum(a, b) + np.log1p(np.exp(-gap))


def power(base: Values, exponent: Values) -> Values:
    """A negative base needs a whole exponent."""
    size = np.exp(exponent * np.log(np.abs(base)))
    half = 0.5 * exponent
    signed = np.where(np.floor(half) == half, size, -size)
    signed = np.where(np.floor(exponent) == exponent, signed, np.nan)
    return np.where(exponent == 0, 1, np.where(base == 1, 1, np.where(base < 0, signed, size)))
