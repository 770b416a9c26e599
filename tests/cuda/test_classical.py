"""The classical learners give on a GPU what they give on the CPU."""

import inspect
import pickle
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import xpnn
from tests.support import both_dtypes, normal

X = normal(30, 4) * [3, 2, 1, 1]
Y = X[:, :3].argmax(axis=1)
ESTIMATORS = [
    xpnn.LinearRegression(),
    xpnn.LinearRegression(solver="gd", max_iter=20, tol=None),
    xpnn.LinearRegression(solver="gd", learning_rate=0.01, max_iter=20),
    xpnn.Perceptron(max_iter=4),
    *(xpnn.HebbianLearner(2, rule=r, epochs=2, random_state=0) for r in ("hebb", "oja", "sanger")),
    xpnn.SelfOrganizingMap(3, 5, epochs=2, random_state=0),
    xpnn.McCullochPitts(),
]
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def gpu(gpu, request):
    """The simulated card gains the linear algebra that the installed CuPy has."""
    if "card" in request.fixturenames:
        real = request.getfixturevalue("card").cupy.linalg

        def call(name, *args, **options):
            inspect.signature(getattr(real, name)).bind(*args, **options)
            result = getattr(np.linalg, name)(*[array.get() for array in args], **options)
            return [*map(gpu.asarray, result)] if isinstance(result, tuple) else gpu.asarray(result)

        names = "eigh", "eigvalsh", "lstsq", "norm", "qr", "svd"
        gpu.linalg = SimpleNamespace(**{name: partial(call, name) for name in names})
    return gpu


def answer(model, x):
    return model.predict(x) if hasattr(model, "predict") else model.transform(x)


@both_dtypes
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_agrees_with_the_cpu(gpu, estimator, dtype):
    x, tolerance = X.astype(dtype), 1000 * np.finfo(dtype).eps
    on_cpu = clone(estimator).fit(x, Y)
    on_gpu = clone(estimator).set_params(device="cuda").fit(gpu.asarray(x), gpu.asarray(Y))
    for name, value in vars(pickle.loads(pickle.dumps(on_gpu))).items():
        if name.endswith("_"):
            assert type(value) is type(getattr(on_cpu, name))
            assert_allclose(value, getattr(on_cpu, name), tolerance, tolerance, err_msg=name)
    assert type(answer(on_gpu, x)) is np.ndarray
    assert_allclose(answer(on_gpu, gpu.asarray(x)).get(), answer(on_cpu, x), tolerance, tolerance)


@pytest.mark.parametrize(
    "x",
    [
        normal(30, 40),
        np.column_stack([X, X[:, 0] + X[:, 1], np.ones(30)]),
        np.column_stack([X, X[:, 0] + 1e-5 * normal(30, seed=1)]),
    ],
    ids=["wide", "dependent", "nearly dependent"],
)
def test_every_way_to_least_squares(gpu, x):
    weights = 1 + Y
    models = [xpnn.LinearRegression(device=d).fit(x, Y, weights) for d in ("cuda", "cpu")]
    assert_allclose(models[0].coef_, models[1].coef_, rtol=1e-7, atol=1e-10)


def test_a_maps_errors(gpu):
    som = xpnn.SelfOrganizingMap(3, 5, random_state=0).fit(X)
    expected = som.quantization_error(X), som.topographic_error(X)
    som.set_params(device="cuda")
    assert_allclose((som.quantization_error(X), som.topographic_error(X)), expected)


@pytest.mark.parametrize("estimator", ESTIMATORS[3:-1], ids=repr)
def test_no_rule_waits_for_the_card_at_each_sample(card, estimator):
    for copies in (1, 3):
        before = card.waits
        clone(estimator).set_params(device="cuda").fit(np.tile(X, (copies, 1)), np.tile(Y, copies))
        assert 0 < card.waits - before < len(X)
