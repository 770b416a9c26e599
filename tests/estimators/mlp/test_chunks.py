"""`partial_fit` and warm starts on rows that the first ones did not foretell."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn import neural_network
from sklearn.preprocessing import scale

from xpnn import MLPClassifier, MLPRegressor, datasets

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Stochastic Optimizer")

X = np.random.default_rng(0).normal(size=(3000, 4))
Y = np.sin(2 * X[:, 0]) + X[:, 1]


def streamed(mlp, x, y, rows, passes=1):
    for start in [*range(0, len(y), rows)] * passes:
        mlp.partial_fit(x[start : start + rows], y[start : start + rows])
    return mlp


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
    mlp = MLPRegressor(random_state=0).partial_fit(X[:50], Y[:50])
    before = mlp.predict(X)
    with pytest.raises(ValueError, match="infinity"):
        mlp.partial_fit(container([[np.inf, 0, 0, 0]]), [1.0])
    assert_allclose(mlp.predict(X), before)


@pytest.mark.parametrize("key", ["longitude", "income", "price"])
def test_sorted_raw_chunks_do_as_well_as_scikit_learn_on_standardised_ones(data_folder, key):
    x, y, *_ = datasets.load_california_housing(data_folder / datasets.HOUSING_FILE)
    order = np.argsort({"longitude": x[:, 7], "income": x[:, 0], "price": y.ravel()}[key])
    x, y = x[order].astype(float), y.ravel()[order].astype(float)
    ours = streamed(MLPRegressor(random_state=0), x, y, 500, passes=6).score(x, y)
    x, y = scale(x), scale(y)
    theirs = streamed(neural_network.MLPRegressor(random_state=0), x, y, 500, passes=6).score(x, y)
    assert ours > theirs - 0.05


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_markers_that_arrive_late_neither_meet_nor_flatten_their_column(container):
    x, y = X.copy(), Y.copy()
    x[1000::10, 0], y[1000::10] = -9999, 3
    x[2005::10, 0], y[2005::10] = -8888, -3
    mlp = streamed(MLPRegressor(learning_rate_init=0.01, random_state=0), container(x), y, 100, 20)
    assert mlp.score(X[:1000], Y[:1000]) > 0.85
    assert mlp.predict(x[2000::10]).mean() - mlp.predict(x[2005::10]).mean() > 3


def test_a_stream_that_begins_with_only_a_marker():
    x = np.where((np.arange(len(X)) < 500)[:, None], -9999, X[:, :1])
    y = np.where(x[:, 0] == -9999, 0, x[:, 0])
    assert streamed(MLPRegressor(random_state=0), x, y, 50, 5).score(x, y) > 0.9


@pytest.mark.parametrize("loss", ["squared_error", "huber", "poisson"])
def test_the_scaling_follows_drift_and_a_fitted_model_keeps_its_predictions(loss):
    mlp = MLPRegressor(loss, max_iter=3, random_state=0).fit(X, np.exp(Y))
    before, x = mlp.predict(X), 50 * X + 200
    mlp.set_params(learning_rate_init=1e-14).partial_fit(x, 1e3 * np.exp(Y))
    assert_allclose(mlp.predict(X), before, atol=1e-5)
    low, high = mlp.input_bounds_
    assert ((low < x) & (x < high)).all()


def test_more_of_the_same_rows_leave_the_scaling_alone():
    x = np.c_[X, np.exp(3 * X[:, 0])]
    mlp = MLPRegressor(max_iter=1).fit(x, Y)
    before = mlp.held_inputs(x)
    assert_allclose(streamed(mlp, x, Y, 500, passes=2).held_inputs(x), before)


def test_a_first_count_of_zero_does_not_fix_the_scale_of_later_ones():
    y = 1e5 * np.exp(X[:, 0] / 2)
    mlp = MLPRegressor("poisson", random_state=0).partial_fit(X[:1], [0])
    assert streamed(mlp, X, y, 20, passes=3).score(X, y) > 0.9


@pytest.fixture
def shops(pd):
    """A town and a gap that the first 600 rows lack."""
    is_late = np.arange(len(X)) >= 600
    town = np.where(is_late & (X[:, 2] > 0.5), "Ely", np.where(X[:, 3] > 0, "Ayr", "Rye"))
    area = np.where(is_late & (X[:, 1] > 1), np.nan, X[:, 0])
    y = np.where(np.isnan(area), -5, area) + 8 * (town == "Ely")
    return pd.DataFrame({"area": area, "town": town}), y


@pytest.mark.parametrize("is_scaled", [True, False])
def test_a_category_and_a_gap_that_arrive_late_are_learnt(shops, is_scaled):
    frame, y = shops
    options = {"learning_rate_init": 0.01, "random_state": 0, "scale": is_scaled}
    warm = MLPRegressor(warm_start=True, **options).fit(frame[:600], y[:600])
    assert warm.coefs_[0].shape == (3, 100)
    for mlp in (warm.fit(frame, y), streamed(MLPRegressor(**options), frame, y, 300, passes=5)):
        assert mlp.score(frame, y) > 0.95
        assert len(mlp.coefs_[0]) == len(mlp.encoded_feature_names_) == 5


def test_growing_keeps_the_optimizers_state():
    options = {"scale": False, "shuffle": False, "alpha": 0, "random_state": 0}
    grown = MLPClassifier(**options).partial_fit(X, Y > 0, classes=[False, True])
    same, x, weights = copy.deepcopy(grown), X.copy(), np.arange(len(X)) > 0
    x[0, 0] = np.nan  # in a row that weighs nothing
    grown.partial_fit(x, Y > 0, weights)
    same.partial_fit(X, Y > 0, weights)
    assert len(grown.coefs_[0]) == 5
    assert_allclose(grown.predict_proba(X), same.predict_proba(X), atol=1e-12)


def test_a_refused_chunk_with_a_new_category_changes_nothing(shops):
    frame, y = shops
    mlp = MLPRegressor().partial_fit(frame[:600], y[:600])
    before = mlp.predict(frame[:600])
    with pytest.raises(ValueError, match="columns"):
        mlp.partial_fit(frame, np.c_[y, y])
    assert_allclose(mlp.predict(frame[:600]), before)
    assert mlp.partial_fit(frame, y).encode(frame).shape[1] == 5
