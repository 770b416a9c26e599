"""Gaps in the plain arrays that ensembles and selectors hand to an estimator."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.ensemble import AdaBoostRegressor, BaggingRegressor

from tests.tables.support import dense, fitted
from xpnn import MLPRegressor

FORMS = [np.array, sparse.csr_array, sparse.csc_matrix, np.float32, lambda x: x.astype(object)]


@pytest.fixture
def x():
    """Whole numbers, which float32 holds exactly. The last two columns are mostly zeros."""
    random = np.random.default_rng(0)
    return random.integers(1, 99, (60, 4)) * (random.random((60, 4)) < [1, 0.7, 0.3, 0.1]) * 1.0


@pytest.mark.parametrize("form", FORMS)
def test_gaps_are_filled_and_flagged(x, form):
    x[:5, 0] = x[20:50, 2] = np.nan
    given = form(x)
    mlp = fitted(given)
    expected = np.c_[np.where(np.isnan(x), np.nanmedian(x, axis=0), x), np.isnan(x[:, [0, 2]])]
    assert_array_equal(dense(mlp.encode(given)), expected)
    assert list(mlp.encoded_feature_names_[3:]) == ["x3", "x0 is missing", "x2 is missing"]
    assert sparse.issparse(mlp.encode(given)) == sparse.issparse(given)
    assert_array_equal(dense(given).astype(float), x)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [1, 59, 60])
def test_a_gap_that_training_never_had_takes_the_median(x, form, rows):
    x = x[:rows]
    mlp, medians = fitted(form(x)), np.median(x, axis=0, keepdims=True)
    gaps = form(np.full((1, 4), np.nan))
    with pytest.warns(UserWarning, match="median: column 'x0' holds a gap in 1 row; .*'x3'"):
        encoded, predicted = mlp.encode(gaps), mlp.predict(gaps)
    assert_array_equal(dense(encoded), medians)
    assert predicted == pytest.approx(mlp.predict(form(medians)))


def test_the_few_values_of_a_long_column_are_all_found():
    x = np.full((50_000, 1), np.nan)
    x[[7, 11, 13], 0] = 1, 5, 6
    assert fitted(x).encode(x[:1]).tolist() == [[5, 1]]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("repeats", [1, 50])
def test_infinity_is_refused(x, form, repeats):
    mlp, x = fitted(x), np.tile(x, (repeats, 1))
    x[3, 1], x[4, 0] = -np.inf, np.nan
    for call in fitted, mlp.predict, mlp.encode:
        with pytest.raises(ValueError, match="'x1' holds infinity"):
            call(form(x))


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.uint8])
def test_a_clean_array_is_not_copied(x, dtype):
    x = x.astype(dtype)
    assert fitted(x).encode(x) is x


def test_huge_values_are_not_taken_for_infinity(x):
    huge = np.full((1, 4), 1e308)
    assert_array_equal(fitted(x).encode(huge), huge)


def test_adaboost_passes_gaps_on_once_its_own_check_is_off(x):
    y = x[:, 0].copy()
    x[::9, 1] = np.nan
    boost = AdaBoostRegressor(MLPRegressor(solver="lbfgs", max_iter=20), n_estimators=2)
    with config_context(assume_finite=True):
        assert boost.set_params(random_state=0).fit(x, y).score(x, y) > 0.9
        with pytest.raises(ValueError, match="infinity"):
            boost.predict(np.full((1, 4), np.inf))


def test_bagging_is_not_told_to_declare_what_it_has_undeclared(pd):
    frame = pd.DataFrame({"country": pd.Categorical(["NA", "ZA", None] * 20)})
    with pytest.warns(UserWarning, match="'NA' = a gap.*one-hot encode the column first"):
        BaggingRegressor(MLPRegressor(max_iter=1), 1, random_state=0).fit(frame, range(60))
    with pytest.raises(ValueError, match=r"identifier.*an array has no categorical dtype"):
        fitted(np.array([*"abcdefghijkl"], object)[:, None])


def test_an_array_of_objects_is_read_as_its_frame(pd):
    frame = pd.DataFrame({"x0": pd.array([1, None, 4], "Int64"), "x1": ["a", None, "b"]})
    mlp = fitted(frame.to_numpy())
    assert_array_equal(mlp.encoded_feature_names_, fitted(frame).encoded_feature_names_)
    assert_array_equal(mlp.encode(frame.to_numpy()), fitted(frame).encode(frame))
    assert mlp.encode([[7, "B"]]).tolist() == [[7, 0, 0, 1, 0]]
