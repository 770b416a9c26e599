"""The compiled elementary functions against higher precision."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import special

from tests.support import Rig, both_dtypes

UFUNCS = {f.__name__: f for f in (np.exp, np.expm1, np.tanh, np.log, np.log1p, special.erfc)}
FORMULAS = {name: lambda x, ufunc=ufunc: ufunc(x) for name, ufunc in UFUNCS.items()}
MOST_ULP = {"exp": 2, "expm1": 4, "tanh": 4, "log": 4, "log1p": 4, "erfc": 8}

each_function = pytest.mark.parametrize("name", UFUNCS)


def compiled(name, x):
    rig = Rig(x.dtype)
    out, result = rig.output((1, len(x)), start=123)
    rig.ops.map(FORMULAS[name], rig.input(x[None]), out=[out])
    rig.run()
    return result[0]


def whole_range(dtype, count):
    """Every magnitude, then more densely where these functions bend, overflow and vanish."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = 2.0 ** random.uniform(info.minexp, info.maxexp - 0.001, count)
    small = 2.0 ** random.uniform(-info.nmant, 0, count // 4)
    dense = [random.uniform(-end, end, count) for end in (2, 28, np.log(float(info.max)))]
    return np.concatenate([sizes, -sizes, 1 + small, 1 - small, small - 1, *dense]).astype(dtype)


@both_dtypes
@each_function
def test_error_is_a_few_ulp_over_the_whole_range(optional, dtype, name):
    info = np.finfo(dtype)
    x = whole_range(dtype, 50_000 if dtype == "float32" else 400)
    with np.errstate(all="ignore"):
        exact = UFUNCS[name](x.astype(np.float64))
        rounded = exact.astype(dtype)
    result = compiled(name, x)

    vanishes, finite = np.abs(rounded) < 4 * info.tiny, np.isfinite(rounded)
    assert_array_equal(result[~finite], rounded[~finite])
    assert (np.abs(result[vanishes]) <= 4 * info.tiny).all()  # subnormal numbers are flushed

    x, result, exact, rounded = (a[finite & ~vanishes] for a in (x, result, exact, rounded))
    ulp = np.spacing(np.abs(rounded))
    if dtype == "float32":
        errors = np.abs(result - exact) / ulp
    else:
        mpmath = optional("mpmath")
        # Beyond this, those that are finite have reached their limits to far more than 100 bits.
        x = x if name.startswith("log") else x.clip(-800, 800)
        with mpmath.workprec(100):
            rows = zip(x.tolist(), result.tolist(), ulp.tolist(), strict=True)
            errors = np.array([float(abs(getattr(mpmath, name)(a) - b) / c) for a, b, c in rows])
    assert errors.max() <= MOST_ULP[name], f"at {x[errors.argmax()]}"


@both_dtypes
@pytest.mark.parametrize("function", [np.sin, np.cos])
def test_sine_and_cosine_in_their_stated_range(dtype, function):
    random = np.random.default_rng(0)
    near_zeros = np.arange(-200, 200) * (np.pi / 2)
    sizes = random.choice([-1, 1], 20_000) * 10 ** random.uniform(
        -20, 4 if dtype == "float32" else 6, 20_000
    )
    x = np.concatenate([sizes, near_zeros, random.uniform(-7, 7, 20_000)]).astype(dtype)
    FORMULAS["wave"] = lambda x: function(x)
    exact = function(x.astype(np.float64))  # itself within one ulp
    assert (
        np.abs(compiled("wave", x) - exact) <= 4 * np.spacing(np.abs(exact).astype(dtype))
    ).all()
    assert np.isnan(compiled("wave", np.array([np.nan, np.inf, -np.inf], dtype))).all()


@both_dtypes
@each_function
def test_special_values(dtype, name):
    x = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, -1e30], dtype)
    x = np.append(x, np.array({"log": [1, -1], "log1p": [-1, -2]}.get(name, [1e30]), dtype))
    with np.errstate(all="ignore"):
        expected = UFUNCS[name](x)
    assert_array_equal(compiled(name, x), expected)
