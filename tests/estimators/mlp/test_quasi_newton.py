"""L-BFGS and its line search, against SciPy's L-BFGS-B."""

from itertools import islice

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize, rosen, rosen_der

from xpnn.estimators.mlp.quasi_newton import Point, descend


def valley(x):
    return rosen(x), rosen_der(x)


def ripples(x):
    return (0.02 * x**2 + np.sin(3 * x)).sum(), 0.04 * x + 3 * np.cos(3 * x)


def plateau(x):
    return np.log1p(x**2).sum(), 2 * x / (1 + x**2)


def walls(x):
    return (np.exp(x) - 3 * x).sum(), np.exp(x) - 3


def funnel(x):
    return np.sqrt(1e-4 + x**2).sum(), x / np.sqrt(1e-4 + x**2)


def path(function, start, iterations):
    return list(islice(descend(function, Point(start, *function(start))), iterations))


def noting(function, tried):
    return lambda x: (tried.append(x.copy()), function(x))[1]


@pytest.mark.parametrize("function", [valley, ripples, plateau, walls, funnel])
def test_it_tries_the_points_that_scipy_tries(function):
    random = np.random.default_rng(0)
    for spread in np.geomspace(0.01, 10, 60):
        start, ours, theirs = random.normal(0, spread, 12), [], []
        options = {"maxiter": 4}
        result = minimize(noting(function, theirs), start, (), "L-BFGS-B", True, options=options)
        path(noting(function, ours), start, result.nit)
        assert_allclose(ours, theirs, 1e-5, 1e-6)


def test_old_steps_are_forgotten_as_in_scipy():
    start = np.random.default_rng(0).normal(size=40)
    theirs = minimize(valley, start, (), "L-BFGS-B", True, options={"maxiter": 35})
    assert_allclose(path(valley, start, 35)[-1].x, theirs.x, atol=1e-7)


@pytest.mark.parametrize("beyond", [(np.inf, 0.0), (np.nan, np.nan), (-5.0, np.nan)])
def test_it_backs_away_from_an_overflow(beyond):
    def function(x):
        return (x @ x, 2 * x) if x[0] > -1e-3 else (beyond[0], np.full(1, beyond[1]))

    assert abs(path(function, np.array([0.01]), 3)[-1].x[0]) < 1e-9


def test_it_never_climbs_on_a_false_gradient():
    points = path(lambda x: (x @ x, -2 * x), np.ones(3), 5)
    assert all(point.value <= 3 for point in points)
    assert not path(lambda x: (0.0, 0 * x), np.ones(3), 5)
