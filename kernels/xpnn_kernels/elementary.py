"""exp, log and their kin, from operations that every vector unit has.

The C library's versions take one number at a time. These take `Expression`s or arrays, and stay
within a few ulp in float32 and float64.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from xpnn_kernels.formulas import Values

LN2 = math.log(2)
# ln 2 in two parts. The first has so few bits that any exponent times it is exact.
LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469058277e-4


def _integer(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"int{8 * dtype.itemsize}")


def _bits(value: float, dtype: np.dtype) -> int:
    return int(np.array(value, dtype).view(_integer(dtype)))


def _polynomial(x: Values, coefficients: Sequence[float]) -> Values:
    """Horner's rule; the constant term comes first."""
    total: Values = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _power_of_two(exponent: Values, dtype: np.dtype) -> Values:
    info = np.finfo(dtype)
    return ((exponent + (info.maxexp - 1)) << info.nmant).view(dtype)


def _split_exp(x: Values, lowest_exponent: int) -> tuple[Values, Values]:
    """The integer n and the small p for which exp(x) = 2**n (1 + p)."""
    info = np.finfo(x.dtype)
    x = np.minimum(np.maximum(x, lowest_exponent * LN2), (info.maxexp + 0.4) * LN2)
    # Adding this rounds to a whole number, and leaves that number in the low bits.
    rounder = 1.5 * 2.0**info.nmant
    shifted = x * (1 / LN2) + rounder
    whole = shifted - rounder
    rest = x - whole * LN2_HIGH - whole * LN2_LOW
    degree = 7 if x.dtype == np.float32 else 13
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(2, degree + 1)])
    return shifted.view(_integer(x.dtype)) - _bits(rounder, x.dtype), rest + rest * rest * series


def exp(x: Values) -> Values:
    info = np.finfo(x.dtype)
    exponent, small = _split_exp(x, info.minexp - info.nmant - 2)
    half = exponent >> 1  # 2**exponent itself may be out of range
    return (1 + small) * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def expm1(x: Values) -> Values:
    exponent, small = _split_exp(x, -np.finfo(x.dtype).nmant - 3)
    half_power = _power_of_two(exponent - 1, x.dtype)
    return 2 * (half_power * small + (half_power - 0.5))


def tanh(x: Values) -> Values:
    grown = expm1(2 * np.minimum(np.abs(x), 20))  # tanh(20) rounds to 1
    return np.copysign(grown / (grown + 2), x)


def log(x: Values) -> Values:
    """Subnormal numbers count as zero."""
    info = np.finfo(x.dtype)
    bits = x.view(_integer(x.dtype))
    exponent = (bits - _bits(math.sqrt(0.5), x.dtype)) >> info.nmant
    near_one = (bits - (exponent << info.nmant)).view(x.dtype)
    # log(m) = 2 atanh(s), where s = (m - 1) / (m + 1)
    s = (near_one - 1) / (near_one + 1)
    terms = 5 if x.dtype == np.float32 else 11
    series = _polynomial(s * s, [2 / (2 * term + 1) for term in range(1, terms)])
    whole = exponent.astype(x.dtype)
    result = whole * LN2_HIGH + (2 * s + (s * (s * s) * series + whole * LN2_LOW))
    result = np.where(x < float(info.tiny), -math.inf, np.where(x < math.inf, result, x))
    return np.where(x < 0, math.nan, result)


def log1p(x: Values) -> Values:
    total = 1 + x
    lost = x - (total - 1)  # what rounding the sum dropped
    return log(total) + np.where(np.abs(lost) > 0, lost / total, 0)


ERFC_PIVOT = 3.0
# By the size of a float: where erfc has fallen to zero, and the degree of its polynomial.
ERFC_FITS = {4: (10.25, 9), 8: (28.0, 22)}


@cache
def _erfc_series(last: float, degree: int) -> list[float]:
    """(z + 3) exp(z²) erfc(z) is smooth in t = z / (z + 3) - 1/2, so a short polynomial fits it."""
    from scipy.special import erfcx

    # Many more points than terms, so that the samples' own rounding averages out.
    t = (np.polynomial.chebyshev.chebpts1(2000) + 1) * last / (last + ERFC_PIVOT) / 2 - 0.5
    z = ERFC_PIVOT * (0.5 + t) / (0.5 - t)
    smooth = (z + ERFC_PIVOT) * erfcx(z)
    series = np.polynomial.Polynomial([0.0])
    for _ in range(2):  # the second pass fits what rounding cost the first
        fit = np.polynomial.Chebyshev.fit(t, smooth - series(t), degree, w=1 / smooth)
        series += fit.convert(kind=np.polynomial.Polynomial)
    return series.coef.astype(float).tolist()


def _scaled_erfc(x: Values) -> tuple[Values, Values]:
    """z, which is |x| for as long as erfc is not zero, and exp(z²) erfc(z)."""
    last, degree = ERFC_FITS[x.dtype.itemsize]
    z = np.minimum(np.abs(x), last)
    inverse = 1 / (z + ERFC_PIVOT)
    return z, inverse * _polynomial(z * inverse - 0.5, _erfc_series(last, degree))


def ndtr(x: Values) -> Values:
    """The normal distribution function. A formula that needs the density too shares its exp."""
    tail = np.exp(-0.5 * x * x) * (0.5 * _scaled_erfc(x * math.sqrt(0.5))[1])
    return np.where(x < 0, tail, 1 - tail)


def erfc(x: Values) -> Values:
    z, scaled = _scaled_erfc(x)
    # exp would magnify the rounding of z², so square exactly a part with half the bits.
    spare = np.finfo(x.dtype).nmant // 2 + 1
    high = ((z.view(_integer(x.dtype)) >> spare) << spare).view(x.dtype)
    rest = (high - z) * (high + z)
    correction = _polynomial(rest, [1 / math.factorial(power) for power in range(6)])
    tail = np.where(z == 0, 1, exp(-high * high) * (correction * scaled))
    return np.where(x < 0, 2 - tail, tail)


# Pi in parts. All but the last have so few bits that a count of half turns times one is exact.
PI_PARTS = {
    4: (3.140625, 0.0009670257568359375, 6.277114152908325e-07, 1.2154201256553421e-10),
    8: (3.1415926534682512, 1.2154201012607932e-10, 4.044532497591901e-21),
}


def _sine(x: Values, quarters: int) -> Values:
    """sin(x + quarters * pi / 2), for x up to 10,000 in float32 and a million in float64.

    Past that, the error is as if x had been rounded once more.
    """
    rounder, integer = 1.5 * 2.0 ** np.finfo(x.dtype).nmant, _integer(x.dtype)
    shifted = (x * (1 / math.pi) + 0.5 * quarters) + rounder
    turns, rest = shifted - rounder - 0.5 * quarters, x
    for part in PI_PARTS[x.dtype.itemsize]:
        rest = rest - turns * part
    square = np.minimum(rest * rest, 4)
    terms = range(1, 7 if x.dtype == np.float32 else 11)
    series = _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms])
    sine = np.minimum(np.maximum(rest + rest * square * series, -1), 1)
    sign = shifted.view(integer) << (8 * x.dtype.itemsize - 1)  # an odd count turns it
    return (sine.view(integer) ^ sign).view(x.dtype)


def sin(x: Values) -> Values:
    return _sine(x, 0)


def cos(x: Values) -> Values:
    return _sine(x, 1)


def sign(x: Values) -> Values:
    return np.where(x > 0, 1, np.where(x < 0, -1, x))


ELEMENTARY = {
    function.__name__: function
    for function in (exp, expm1, tanh, log, log1p, erfc, ndtr, sin, cos, sign)
}
