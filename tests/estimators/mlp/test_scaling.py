import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.feature_selection import RFE, SelectFromModel
from sklearn.metrics import r2_score

from xpnn import MLPClassifier, MLPRegressor
from xpnn.estimators.mlp.scalers import InputScaler

X = np.random.default_rng(0).normal(size=(3000, 4))
Y = np.sin(2 * X[:, 0]) + X[:, 1]


def scaling_of(x, weights=None, dtype=np.float64):
    return InputScaler.first(x, weights, np.dtype(dtype), bends=True).scaling


def test_normal_columns_get_their_mean_and_deviation():
    scaling = scaling_of(X * [1, 5, 1e-9, 1e9] + [3, 0, 0, 0])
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
    assert_allclose(mlp.held_inputs(x), np.clip(x, *mlp.input_bounds_), atol=1e-12)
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
    assert 255 / scaling_of(x).spread[0] < 2


def test_a_constant_target_is_predicted_exactly():
    assert_allclose(MLPRegressor().fit(X, np.full(len(X), 1e6)).predict(X), 1e6, rtol=1e-12)


@pytest.mark.parametrize("density", [0.005, 0.6])
@pytest.mark.parametrize("container", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
def test_sparse_input_gives_what_dense_does(container, density):
    x = sparse.random_array((300, 200), density=density, rng=0).toarray() * 50
    x[:, 0] = X[:300, 0] + 100
    dense, thin = (
        MLPRegressor(max_iter=3, random_state=0).fit(m, Y[:300]) for m in (x, container(x))
    )
    assert_allclose(thin.predict(container(x)), dense.predict(x), atol=1e-9)


def test_sparse_rows_are_predicted_by_the_weights_that_early_stopping_kept():
    x = sparse.random_array((200, 60), density=0.03, rng=0, format="csr")
    mlp = MLPRegressor(early_stopping=True, learning_rate_init=0.05, random_state=0).fit(x, Y[:200])
    assert np.argmin(mlp.validation_loss_curve_) < mlp.n_iter_ - 1
    assert_allclose(mlp.predict(x), mlp.predict(x.toarray()), atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [1, 2, 11, 21, 300, 3000])
def test_weights_of_one_give_the_scaling_that_none_do(rows, dtype):
    random = np.random.default_rng(0)
    filled = random.random((rows, 40)) < np.linspace(0, 1, 40)
    x = np.hstack([random.standard_cauchy((rows, 40)) * filled, random.poisson(2, (rows, 9))])
    plain, weighed = (scaling_of(x, w, dtype) for w in (None, np.ones(rows)))
    for name, value in vars(weighed).items():
        assert_allclose(getattr(plain, name), value, 1e-5)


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
def test_the_ends_cover_every_row_of_a_large_table(shape):
    x = np.random.default_rng(0).normal(size=shape)
    x[-1, 0] = 9
    assert_allclose(scaling_of(x).ends, [x.min(axis=0), x.max(axis=0)])


@pytest.mark.parametrize("sizes", [(), (5, 4)])
def test_lbfgs_on_very_sparse_input_gives_what_dense_does(kind, sizes, answer):
    x = sparse.random_array((300, 400), density=0.01, rng=0, format="csr")
    y, options = np.arange(300) % 3, {"solver": "lbfgs", "max_iter": 5, "random_state": 0}
    thin, dense = (kind(hidden_layer_sizes=sizes, **options).fit(m, y) for m in (x, x.toarray()))
    assert_allclose(answer(thin, x), answer(dense, x.toarray()), atol=1e-8)


def awkward_column(random):
    """A bulk, then markers, typos and far clusters in any share of the rows."""
    rows = random.choice([40, 500, 5000])
    bulk = random.choice(["normal", "counts", "lognormal", "mostly zero"])
    column = {
        "normal": random.normal(50, 10, rows).round(1),
        "counts": random.integers(1, 6, rows).astype(float),
        "lognormal": (100 * random.lognormal(0, 3, rows)).round(),
        "mostly zero": random.integers(1, 99, rows) * (random.random(rows) < 0.1) * 1.0,
    }[bulk]
    for _ in range(random.integers(4)):
        count = max(1, int(rows * random.choice([0, 0.01, 0.4, 0.6])))
        size = random.choice([-1, 1]) * random.choice([999, 8888, 9999, 1e6, 1e12, 1e30])
        is_marker = count > rows / 4 and abs(size) > 1e6  # else the far values would be the bulk
        far = size * random.choice(
            [np.ones(count), random.integers(1, 2 if is_marker else 10, count)]
        )
        column[random.choice(rows, count, replace=False)] = far
    return column[:, None]


@pytest.mark.parametrize("seed", range(60))
def test_distinct_training_values_stay_apart_and_in_order(seed):
    x = awkward_column(np.random.default_rng(seed))
    whole = scaling_of(x)
    streamed = InputScaler.first(x[:7], None, x.dtype, bends=True)
    for start in range(7, len(x), 97):
        streamed.follow(x[start : start + 97], None, x.dtype, bends=True)
    for scaling in (whole, scaling_of(sparse.csr_array(x)), streamed.scaling):
        scaled = scaling.scaled(np.unique(x)[:, None])[:, 0]
        assert (np.diff(scaled) > 0).all()
        assert np.abs(scaled).max() < 100
        assert ((x >= scaling.limits[::2].T) & (x <= scaling.limits[1::2].T)).any(axis=1).all()


@pytest.mark.parametrize(
    ("markers", "share", "container"),
    [
        ([-9999], 0.01, np.array),
        ([-9999], 0.6, np.float32),
        ([0], 0.6, sparse.csr_array),
        ([-9999, -8888], 0.4, np.float32),
        ([-9999, 9999], 0.4, sparse.csr_array),
    ],
)
def test_markers_are_learnt_and_leave_the_rest_of_their_column_alone(markers, share, container):
    random = np.random.default_rng(1)
    is_marked, which = random.random(len(X)) < share, random.integers(len(markers), size=len(X))
    x = np.where(is_marked, np.array(markers)[which], 1990 + 10 * X[:, 0])[:, None]
    y = np.where(is_marked, 2 - 4 * which, np.sin(2 * X[:, 0]))
    found = MLPRegressor(random_state=0).fit(container(x), y).predict(container(x))
    assert r2_score(y[~is_marked], found[~is_marked]) > 0.85
    assert_allclose(found[is_marked], y[is_marked], atol=0.3)


@pytest.mark.parametrize("share", [0.05, 0.5])
@pytest.mark.parametrize("markers", [[-9999, -8888, -7777], [-999, -888, -777, 888, 999]])
def test_markers_that_outnumber_the_values_of_a_flag(markers, share):
    random = np.random.default_rng(0)
    flag, is_real = random.integers(2, size=3000), random.random(3000) > share
    x = np.where(is_real, flag, random.choice(markers, 3000))[:, None]
    assert MLPClassifier(random_state=0).fit(x, flag).score(x[is_real], flag[is_real]) == 1


@pytest.mark.parametrize(("mean", "deviation", "marker"), [(40, 10, -999), (0, 1, -99)])
@pytest.mark.parametrize("every", [33, 60])
def test_a_marker_in_nearly_every_row(mean, deviation, marker, every):
    is_real, values = np.arange(len(X)) % every == 0, mean + deviation * X[:, 0]
    x, y = np.where(is_real, values, marker)[:, None], np.where(is_real, values, mean)
    assert MLPRegressor(random_state=0).fit(x, y).score(x[is_real], y[is_real]) > 0.9


@pytest.mark.parametrize("options", [{"activation": "identity"}, {"hidden_layer_sizes": ()}])
def test_a_linear_model_warns_of_the_markers_that_flatten_a_column(options):
    x = X.copy()
    x[::10, 2] = -9999
    with pytest.warns(UserWarning, match=r"flatten the rest of columns \['x2'\]"):
        MLPRegressor(max_iter=1, **options).fit(x, Y)


@pytest.mark.parametrize("marker", [None, -9999])
@pytest.mark.parametrize(("start", "step"), [(1e7, 1), (20240102, 2), (1.7e9, 128)])
def test_neighbouring_float32_values_are_told_apart(start, step, marker):
    y = np.arange(1000) % 4
    x = (start + step * y).astype(np.float32)[:, None]
    if marker:
        x[-50:] = marker
    assert_allclose(MLPRegressor(random_state=0).fit(x, y).predict(x[:4]), y[:4], atol=0.2)


def test_input_bounds_refuse_to_describe_a_bent_scaling():
    mlp = MLPRegressor(max_iter=1).fit(np.exp(3 * X), Y)
    with pytest.raises(AttributeError, match=r"mlp.held_inputs\(X\)"):
        _ = mlp.input_bounds_


@pytest.mark.parametrize("selector", [RFE, SelectFromModel])
def test_selectors_find_the_columns_that_matter_by_value_or_by_gap(selector):
    x = X[:1000] * [1e3, 1, 1e-3, 1]
    x[::5, 3] = x[::7, 1] = np.nan
    y = X[:1000, 0] + 3 * np.isnan(x[:, 3])
    chosen = selector(MLPRegressor(random_state=0)).fit(x, y).get_support()
    assert chosen.tolist() == [True, False, False, True]


def test_a_text_column_has_one_importance(pd):
    frame = pd.DataFrame({"town": np.array(list("abc"))[np.arange(3000) % 3], "noise": X[:, 0]})
    mlp = MLPClassifier(random_state=0).fit(frame, frame.town == "a")
    town, noise = mlp.feature_importances_
    assert town > noise
    assert town + noise == pytest.approx(1)


def test_many_empty_columns_are_scaled_and_followed_as_in_a_dense_matrix():
    x = np.zeros((len(X), 900))
    x[:, 5::300] = X[:, :3] * (X[:, :3] > np.median(X[:, :3], axis=0))
    later = np.roll(x, 1, axis=1)
    answers = []
    for given in (np.asarray, sparse.csr_array):
        mlp = MLPRegressor(hidden_layer_sizes=(4,), random_state=0).partial_fit(given(x), Y)
        answers.append(mlp.partial_fit(given(later), Y).predict(given(x + later)))
    assert_allclose(*answers, atol=1e-9)


def test_a_sparse_zero_never_hides_a_weight_that_became_nan():
    x = sparse.eye_array(50, format="csr")
    mlp = MLPRegressor(hidden_layer_sizes=(), scale=False, max_iter=1).fit(x, Y[:50])
    assert np.isfinite(mlp.predict(x)).all()
    mlp.coefs_[0][7] = np.nan
    assert np.isnan(mlp.predict(x)).all()


@pytest.mark.parametrize("count", [10, 50, 200])
def test_rare_large_values_keep_their_proportion_beside_noise(count):
    random = np.random.default_rng(0)
    sums = np.r_[random.uniform(1e4, 1e5, count), random.lognormal(3, 0.7, 5000 - count)]
    mlp = MLPRegressor(random_state=0).fit(np.c_[sums, random.normal(size=(5000, 3))], 0.03 * sums)
    asked = np.c_[[2e4, 5e4, 9e4], np.zeros((3, 3))]
    assert_allclose(mlp.predict(asked), [600, 1500, 2700], rtol=0.1)


def test_a_signal_in_the_bulk_and_another_among_rare_large_values():
    is_large = np.arange(len(X)) % 20 == 0
    x = np.where(is_large, np.linspace(2e5, 1e6, len(X)), np.exp(3 + X[:, 0] / 2))[:, None]
    y = np.where(is_large, x[:, 0] / 2e5, X[:, 0])
    found = MLPRegressor(random_state=0).fit(x, y).predict(x)
    for rows in (is_large, ~is_large):
        assert r2_score(y[rows], found[rows]) > 0.8


@pytest.mark.parametrize("sizes", [(), (100,)])
def test_a_target_in_proportion_to_a_heavy_tail(sizes):
    x = np.exp(2.5 * X[:, :1])
    mlp = MLPRegressor(hidden_layer_sizes=sizes, learning_rate_init=0.01, random_state=0)
    assert mlp.fit(x, 0.03 * x[:, 0]).score(x, 0.03 * x[:, 0]) > 0.98


def test_the_bulk_of_a_very_heavy_tail_is_not_flattened():
    x, is_small = np.exp(3 * X[:, :1]), X[:, 0] < 0
    found = MLPRegressor(random_state=0).fit(x, X[:, 0]).predict(x)
    assert r2_score(X[is_small, 0], found[is_small]) > 0.75
