"""A GPU is sent dense rows, which an estimator must not scale a second time."""

import numpy as np
from numpy.testing import assert_allclose
from scipy import sparse

from xpnn import MLPRegressor


def test_an_estimator_on_sparse_rows_is_the_cpus_on_dense_ones(gpu):
    x, y = np.array([[0, 50.0], [30, 60], [0, 90]]), np.array([1.0, 2, 4])
    answers = []
    for device, given in (("cuda", sparse.csr_array(x)), ("cpu", x)):
        mlp = MLPRegressor(hidden_layer_sizes=(), solver="sgd", device=device, random_state=0)
        answers.append(mlp.partial_fit(given, y).predict(given))
    assert_allclose(*answers, rtol=1e-9)
