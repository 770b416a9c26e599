import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

from xpnn import MLPClassifier, MLPRegressor


@pytest.fixture(autouse=True)
def short_runs_may_not_converge():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


@pytest.fixture(scope="session")
def pd(optional):
    return optional("pandas")


@pytest.fixture(params=[MLPClassifier, MLPRegressor])
def kind(request):
    return request.param


@pytest.fixture
def table():
    """Columns of very different size and offset, and three classes that serve as quantities too."""
    x = np.random.default_rng(0).normal(size=(300, 4))
    y = np.digitize(x[:, 0] + x[:, 1] * x[:, 2], [-0.5, 0.5])
    return x * [1, 1e3, 1e-3, 10] + [0, 5e3, 1, -200], y


@pytest.fixture
def answer():
    """An estimator's continuous output."""
    return lambda mlp, x: getattr(mlp, "predict_proba", mlp.predict)(x)
