"""Values at prediction that lie far outside the training range."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import neural_network

import xpnn
from xpnn import MLPClassifier, MLPRegressor, datasets
from xpnn.estimators.mlp.settings import ACTIVATIONS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Stochastic Optimizer")

RANDOM = np.random.default_rng(0)
HOMES = np.c_[RANDOM.uniform(30, 200, 1000), RANDOM.integers(1900, 2020, 1000)]
PRICES = 1000 * HOMES[:, 0] + 2000 * (2025 - HOMES[:, 1])


def warned_once(call, x, match):
    with pytest.warns(UserWarning, match=match) as caught:
        result = call(x)
    assert [warning.filename for warning in caught] == [__file__]
    return result


@pytest.fixture(scope="module")
def prices():
    with pytest.warns(UserWarning, match="Maximum iterations"):
        return MLPRegressor(max_iter=30, random_state=0).fit(HOMES, PRICES)


def test_one_warning_names_the_frames_columns_at_the_callers_line(pd, kind):
    frame = pd.DataFrame({"town": ["Ayr", "Rye"] * 500, "area": HOMES[:, 0], "year": HOMES[:, 1]})
    mlp = kind(max_iter=2).fit(frame, PRICES > 2e5)
    calls = mlp.predict, mlp.hidden_activations, lambda x: mlp.score(x, PRICES > 2e5)
    for call in calls:
        warned_once(call, frame.assign(year=9999), "bound: column 'year' holds 9999. ")
        warned_once(call, frame.assign(year=9999, area=-1e6), "'area' holds -1e.06; column 'year'")


def test_modest_extrapolation_is_silent_and_follows_the_line(prices):
    assert prices.predict([[280, 2000]])[0] == pytest.approx(330_000, rel=0.15)


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_no_price_is_negative_or_many_times_the_largest(loss):
    mlp = MLPRegressor(loss, max_iter=30, random_state=0).fit(HOMES, PRICES)
    far = np.array([[30, 9999], [1e9, -9999], [-1e9, 1e300], [100, 1950]])
    found = warned_once(mlp.predict, far, "x0.*x1")
    assert PRICES.min() * 0.999 <= found.min() < found.max() < 2.5 * PRICES.max()
    assert_allclose(found[-1], mlp.predict(far[-1:]))
    served = warned_once(mlp.network_.predict, far, "column 0.*column 1")[:, 0]
    assert_allclose(np.exp(served) if loss == "poisson" else served, found)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_far_value_gives_the_answer_at_its_bound(activation):
    mlp = MLPClassifier(5, activation, max_iter=2, random_state=0).fit(HOMES, PRICES > 2e5)
    far = np.array([[1e6, 1950]])
    expected = mlp.predict_proba(np.clip(far, *mlp.input_bounds_))
    for _ in range(5):  # a shape that comes often takes a shorter path
        assert_array_equal(warned_once(mlp.predict_proba, far, "x0"), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("density", [0.01, 0.3])
def test_sparse_rows_are_held_as_dense_ones_are(density, dtype):
    x = sparse.random_array((1000, 150), density=density, rng=0).toarray()
    x[:, :2], x[::9, 0], x[::13, 0] = HOMES, -9999, -8888
    mlp = MLPRegressor(max_iter=3, random_state=0).fit(sparse.csr_array(x, dtype=dtype), PRICES)
    far = x[:20].astype(dtype)
    far[3, 1], far[5, 7] = 0, 1e6  # a year of zero is not even stored
    dense, thin = (warned_once(mlp.predict, m, "'x1'.*'x7'") for m in (far, sparse.csr_array(far)))
    assert_allclose(thin, dense, rtol=1e-4)
    assert_allclose(dense[6:], mlp.predict(sparse.csr_array(far[6:])), rtol=1e-4)


def test_a_saved_network_holds_and_warns(prices, tmp_path):
    prices.network_.save(tmp_path / "net")
    far = np.array([[30.0, 9999], [100, 1950]])
    served = warned_once(xpnn.load(tmp_path / "net").predict, far, "column 1 holds 9999")
    assert_allclose(served[:, 0], warned_once(prices.predict, far, "x1"))


YEARS = RANDOM.uniform(1900, 2020, (2000, 1))
VALUES = 2000 * (2050 - YEARS[:, 0])


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("typos", [[20200], [20200, 19990], [99999] * 99 + [999999] * 99, [3020]])
def test_typos_in_training_leave_the_guard_on(typos, container, tmp_path):
    x = np.pad(YEARS, ((0, 0), (0, 20)))
    x[: len(typos), 0] = typos
    mlp = MLPRegressor(max_iter=40, random_state=0).fit(container(x), VALUES)
    assert mlp.predict(container(x)).min() > 0
    mlp.network_.save(tmp_path / "net")
    for year in (2500, 4000, 9999):
        far = np.vstack([x[:3], x[-1:]])
        far[-1, 0] = year
        found = warned_once(mlp.predict, container(far), f"'x0' holds {year}")
        assert found[-1] >= 0.999 * VALUES.min()
        served = warned_once(xpnn.load(tmp_path / "net").predict, container(far), f"holds {year}")
        assert_allclose(served[:, 0], found)


def test_a_later_chunk_fills_a_void():
    x = np.r_[[[20200]], YEARS[1:]]
    mlp = MLPRegressor(max_iter=2).fit(x, VALUES).partial_fit([[9999]], [1e5])
    assert np.isfinite(mlp.predict([[9999]]))


def test_a_rare_flag_does_not_borrow_the_range_of_sums_of_money():
    random = np.random.default_rng(0)
    costs = random.uniform(1e3, 5e4, (1000, 2)) * (random.random((1000, 2)) < 0.1)
    x = np.c_[HOMES[:, 0], random.random(1000) < 0.03, costs]
    y = 1000 * x[:, 0] + 20_000 - 40_000 * x[:, 1]
    mlp = MLPRegressor(random_state=0).fit(x, y)
    assert warned_once(mlp.predict, [[40, 9999, 0, 0]], "'x1' holds 9999") >= 0.999 * y.min()
    assert mlp.predict([[40, 20, 0, 0]]) >= 0.999 * y.min()
    assert mlp.network_.predict([[40, 20, 0, 0]]) >= 0.999 * y.min()


def test_the_network_knows_a_frames_columns_by_name(pd, tmp_path):
    frame = pd.DataFrame(HOMES, columns=["area", "year"])
    mlp = MLPRegressor(max_iter=2).fit(frame, PRICES)
    mlp.network_.save(tmp_path / "net")
    for net in (mlp.network_, xpnn.load(tmp_path / "net")):
        assert_allclose(net.predict(frame[["year", "area"]])[:, 0], mlp.predict(frame))
        warned_once(net.predict, frame.assign(year=9999), "column 'year' holds 9999")


def test_validation_rows_do_not_warn():
    mlp = MLPRegressor(max_iter=2).fit(HOMES, PRICES, X_val=HOMES * 1e3, y_val=PRICES)
    assert np.isfinite(mlp.validation_loss_curve_).all()


def test_without_scaling_nothing_is_held():
    options = {"max_iter": 2, "shuffle": False, "random_state": 0}
    ours = MLPRegressor(scale=False, **options).fit(HOMES, PRICES)
    theirs = neural_network.MLPRegressor(**options).fit(HOMES, PRICES)
    assert_allclose(ours.predict(HOMES * 1e6), theirs.predict(HOMES * 1e6))
    assert ours.input_bounds_ is None


@pytest.mark.parametrize("rows", [500, 10_000])
def test_pixels_that_training_hardly_saw_do_not_warn(data_folder, rows):
    x, y, x_test, _ = datasets.load_mnist(data_folder / "mnist")
    mlp = MLPClassifier(8, max_iter=1).fit(x[:rows], y[:rows])
    assert len(mlp.predict(x_test)) == len(x_test)
    warned_once(mlp.predict, x_test[:5] * 255, "more columns")
