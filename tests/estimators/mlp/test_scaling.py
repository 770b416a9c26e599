import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from xpnn import MLPClassifier, MLPRegressor
from xpnn.estimators.mlp.scaling import robust_scaling

X = np.random.default_rng(0).normal(size=(3000, 4))
Y = np.sin(2 * X[:, 0]) + X[:, 1]


def test_normal_columns_get_their_mean_and_deviation():
    scaling = robust_scaling(X * [1, 5, 1e-9, 1e9] + [3, 0, 0, 0], None, X.dtype, clips=True)
    assert_allclose(scaling.spread, [1, 5, 1e-9, 1e9], rtol=0.05)
    assert scaling.centre[0] == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("unit", [1e-150, 1e-3, 1e150])
def test_units_do_not_matter(unit):
    options = {"max_iter": 5, "random_state": 0}
    expected = MLPRegressor(**options).fit(X, Y).predict(X)
    x = (X + 7) * unit
    assert_allclose(MLPRegressor(**options).fit(x, Y / unit).predict(x) * unit, expected, atol=1e-6)


def test_poisson_targets_of_any_size():
    rate = 1e6 * np.exp(X[:, 0] / 2)
    mlp = MLPRegressor("poisson", random_state=0).fit(X, rate)
    assert mlp.score(X, rate) > 0.98
    assert_allclose(np.exp(mlp.network_.predict(X)[:, 0]), mlp.predict(X))


@pytest.mark.parametrize(("value", "every"), [(1e3, 1500), (1e12, 1500), (-9999, 40)])
def test_outliers_neither_flatten_a_column_nor_wreck_a_prediction(value, every):
    x = X.copy()
    x[::every, 0] = value
    mlp = MLPRegressor(random_state=0).fit(x[:2000], Y[:2000])
    assert mlp.score(X[2000:], Y[2000:]) > 0.95
    assert np.abs(mlp.predict(x)).max() < 2 * np.abs(Y).max()
    assert np.isfinite(mlp.input_bounds_).sum() == 1
    assert_allclose(mlp.network_.predict(x)[:, 0], mlp.predict(x), atol=1e-9)


@pytest.mark.parametrize("column", [0.0, 1e9, np.where(np.arange(3000) % 2, 0.3, 0.1 + 0.2)])
def test_a_column_that_never_varied_has_no_say(column):
    x = X.copy()
    x[:, 3] = column
    mlp = MLPRegressor(max_iter=5, random_state=0).fit(x, Y)
    moved = x + np.array([0, 0, 0, 1])
    assert_allclose(mlp.predict(moved), mlp.predict(x), atol=1e-6)


def test_a_rare_value_is_not_blown_up():
    x = np.zeros((3000, 1))
    x[17] = 255
    assert 255 / robust_scaling(x, None, x.dtype, clips=True).spread[0] < 2


def test_a_constant_target_is_predicted_exactly():
    assert_allclose(MLPRegressor().fit(X, np.full(len(X), 1e6)).predict(X), 1e6, rtol=1e-12)


@pytest.mark.parametrize("rows", [1, 10])
def test_a_stream_that_starts_with_too_little_to_scale_by(rows):
    x, y = X * [1e4, 1e-3, 1, 1] + [0, 5, 0, 0], 1e5 * (X[:, 0] + X[:, 1])
    x[0], y[0] = [0, 5, 0, 0], 0
    mlp = MLPRegressor(random_state=0)
    for start in range(0, 2000, rows):
        mlp.partial_fit(x[start : start + rows], y[start : start + rows])
    assert mlp.score(x[2000:], y[2000:]) > 0.9


def test_a_column_that_comes_alive_late_is_learnt_without_a_jump():
    x, y = X * [1, 1e6, 1, 1], X[:, 0] + X[:, 1]
    early = x * [1, 0, 1, 1]
    mlp = MLPRegressor(random_state=0).partial_fit(early, X[:, 0])
    before = mlp.predict(early)
    mlp.set_params(learning_rate_init=1e-12).partial_fit(x, y)
    assert_allclose(mlp.predict(early), before, atol=1e-6)
    for _ in range(20):
        mlp.set_params(learning_rate_init=0.01).partial_fit(x, y)
    assert mlp.score(x, y) > 0.95


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_a_bad_batch_leaves_the_model_as_it_was(container):
    mlp = MLPRegressor(random_state=0).partial_fit(X[:5], Y[:5])
    before = mlp.predict(X)
    with pytest.raises(ValueError, match="infinity"):
        mlp.partial_fit(container([[np.inf, 0, 0, 0]]), [1.0])
    assert_allclose(mlp.predict(X), before)


@pytest.mark.parametrize("density", [0.005, 0.6])
@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_sparse_input_gives_what_dense_does(container, density):
    x = sparse.random_array((300, 200), density=density, rng=0).toarray() * 50
    x[:, 0] = X[:300, 0] + 100
    dense, thin = (
        MLPRegressor(max_iter=3, random_state=0).fit(m, Y[:300]) for m in (x, container(x))
    )
    assert_allclose(thin.predict(container(x)), dense.predict(x), atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [1, 2, 11, 21, 300, 3000])
def test_weights_of_one_give_the_scaling_that_none_do(rows, dtype):
    random = np.random.default_rng(0)
    filled = random.random((rows, 40)) < np.linspace(0, 1, 40)
    x = np.hstack([random.standard_cauchy((rows, 40)) * filled, random.poisson(2, (rows, 9))])
    plain, weighed = (robust_scaling(x, w, np.dtype(dtype), True) for w in (None, np.ones(rows)))
    for name, value in vars(weighed).items():
        assert value is getattr(plain, name) or np.allclose(getattr(plain, name), value, 1e-5, 0)


@pytest.mark.parametrize("offset", [1, 1e6])
def test_a_full_column_among_sparse_ones_keeps_its_digits(offset):
    x = sparse.random_array((300, 400), density=0.01, rng=0, dtype=np.float32).toarray()
    x[:, 7] = offset + np.random.default_rng(0).normal(size=300)
    mlp = MLPRegressor(max_iter=5, random_state=0).fit(x, x[:, 7] - offset)
    assert_allclose(mlp.predict(sparse.csr_array(x)), mlp.predict(x), atol=1e-5)


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_sparse_input_is_never_dense_as_a_whole(solver):
    x = sparse.random_array((10_000, 10_000), density=3e-4, rng=0, format="csr", dtype=np.float32)
    y = np.arange(10_000) % 2
    mlp = MLPClassifier(4, solver=solver, max_iter=1).fit(x[:300], y[:300])  # loads the kernels
    tracemalloc.start()
    mlp.fit(x, y).predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000 * 10_000 * 4 / 5


@pytest.mark.parametrize("shape", [(200_001, 1), (50_003, 7), (301, 2000)])
def test_the_reach_covers_every_row_of_a_large_table(shape):
    x = np.random.default_rng(0).normal(size=shape)
    x[-1, 0] = 9
    scaling = robust_scaling(x, None, x.dtype, clips=True)
    assert_allclose(scaling.reach, np.abs(x - scaling.centre).max(axis=0))


@pytest.mark.parametrize("sizes", [(), (5, 4)])
def test_lbfgs_on_very_sparse_input_gives_what_dense_does(kind, sizes, answer):
    x = sparse.random_array((300, 400), density=0.01, rng=0, format="csr")
    y, options = np.arange(300) % 3, {"solver": "lbfgs", "max_iter": 5, "random_state": 0}
    thin, dense = (kind(hidden_layer_sizes=sizes, **options).fit(m, y) for m in (x, x.toarray()))
    assert_allclose(answer(thin, x), answer(dense, x.toarray()), atol=1e-8)
