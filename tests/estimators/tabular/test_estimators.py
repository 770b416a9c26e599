"""What users ask of the estimators, on tables whose truth is known."""

import contextlib
import os
from unittest import SkipTest

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss
from sklearn.utils.estimator_checks import estimator_checks_generator

import xpnn
from xpnn import TabularClassifier, TabularRegressor
from xpnn.estimators.tabular import base


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def shop(pd):
    """A default model of a skewed price; and new rows with their true means and their prices."""
    random, count = np.random.default_rng(0), 5000
    frame = pd.DataFrame(
        {
            "id": np.arange(count),
            "size": random.normal(size=count),
            "risk": random.random(count),
            "store": random.integers(0, 60, count) * 7,
            "kind": random.choice(["a", "b", None], count),
            "day": pd.Timestamp("2020-01-01")
            + pd.to_timedelta(random.integers(0, 700, count), "D"),
        }
    )
    effects = random.normal(0, 0.4, 420)[frame.store] + 0.5 * (frame.day.dt.day_of_week == 6)
    means = 1000 * np.exp(0.6 * frame["size"] + effects + 0.3 * frame.kind.isna()).to_numpy()
    spread = 0.05 + 0.4 * frame.risk.to_numpy()
    prices = means * np.exp(spread * random.normal(size=count) - spread**2 / 2)
    model = TabularRegressor(categorical_features=["store"], random_state=0)
    with pytest.warns(UserWarning, match="left out: 'id'"):
        model.fit(frame[:3000], prices[:3000])
    return model, frame[3000:], means[3000:], prices[3000:]


def test_it_finds_the_mean_of_a_skewed_target(shop):
    model, frame, means, _ = shop
    assert model.score(frame, means) > 0.93
    assert model.predict(frame).mean() == pytest.approx(means.mean(), rel=0.03)


def test_intervals_cover_and_widen_with_a_column_that_moves_no_mean(shop):
    model, frame, means, prices = shop
    low, high = model.predict_interval(frame).T
    is_inside = (low <= prices) & (prices <= high)
    assert 0.88 < is_inside.mean() < 0.93
    assert is_inside[np.argsort(model.predict(frame))].reshape(5, -1).mean(axis=1).min() > 0.83
    widths = (high - low) / means
    assert widths[frame.risk > 0.8].mean() > 1.8 * widths[frame.risk < 0.2].mean()
    low, high = model.predict_interval(frame, coverage=0.5).T
    assert ((low <= prices) & (prices <= high)).mean() == pytest.approx(0.5, abs=0.05)


def test_importances_follow_the_true_effects_and_are_drawn(shop, optional):
    model = shop[0]
    shares = dict(zip(model.feature_names_in_, model.feature_importances_, strict=True))
    assert sum(shares.values()) == pytest.approx(1)
    assert shares["size"] > shares["store"] > shares["day"] > 5 * shares["risk"] > shares["id"] == 0
    ax = xpnn.plot.feature_importances(model, 2, ax=optional("matplotlib.figure").Figure().gca())
    assert [label.get_text() for label in ax.get_yticklabels()] == ["size", "store"]
    assert [bar.get_width() for bar in ax.patches] == [shares["size"], shares["store"]]


def test_a_dict_is_one_row_whose_columns_are_found_by_name(shop):
    model, frame, *_ = shop
    expected = model.predict(frame)
    for place, row in enumerate(frame[:5].to_dict("records")):
        row = {"extra": "x"} | {name: row[name] for name in reversed(row) if name != "id"}
        np.testing.assert_allclose(model.predict(row), expected[[place]], rtol=1e-5)
    with pytest.raises(ValueError, match="'size'"):
        model.predict(frame.drop(columns="size"))


def test_probabilities_are_calibrated(random):
    x = random.normal(size=(6000, 4))
    truth = expit(2 * x[:, 0] * x[:, 1] + 2 * (x[:, 2] > 1) - 1)
    y = np.where(random.random(6000) < truth, "yes", "no")
    found = (
        TabularClassifier("fast", random_state=0).fit(x[:3000], y[:3000]).predict_proba(x[3000:])
    )
    tenths = np.argsort(found[:, 1]).reshape(10, -1)
    np.testing.assert_allclose(found[tenths, 1].mean(1), truth[3000:][tenths].mean(1), atol=0.06)


def test_noise_teaches_it_nothing_even_in_many_categories(random):
    x = np.column_stack([random.normal(size=(3000, 6)), random.integers(0, [300, 5], (3000, 2))])
    y = random.random(3000) < 0.3
    model = TabularClassifier("fast", categorical_features=[6, 7], random_state=0)
    with pytest.warns(UserWarning, match="never saw"):
        found = model.fit(x[:600], y[:600]).predict_proba(x[600:])
    assert log_loss(y[600:], found) < 1.03 * log_loss(y[600:], np.full(2400, y[:600].mean()))


def test_with_groups_it_does_not_trust_what_only_identifies_a_group(random, brief):
    groups = np.arange(800) // 10
    x, y = random.normal(size=(80, 4))[groups], (random.random(80) < 0.5)[groups]
    new, model = random.normal(size=(500, 4)), TabularClassifier(brief, random_state=0)
    assert model.fit(x, y).predict_proba(new)[:, 1].std() > 0.3
    assert model.fit(x, y, groups=groups.astype(str)).predict_proba(new)[:, 1].std() < 0.2
    with pytest.raises(ValueError, match="1 group"):
        model.fit(x, y, groups=np.zeros(800))


def test_validation_rows_are_the_only_ones_held_out(random, brief, monkeypatch):
    x, calls, train = random.normal(size=(400, 2)), [], base.train
    monkeypatch.setattr(base, "train", lambda *args: calls.append(args) or train(*args))
    model = TabularRegressor(brief, random_state=0)
    noise = random.normal(size=100)
    model.fit(x[:300], x[:300, 0], X_val=x[300:], y_val=x[300:, 0] + noise)
    assert np.flatnonzero(calls[0][1][0].is_held_out).tolist() == list(range(300, 400))
    width = 2 * np.quantile(abs(noise), 0.9)
    assert np.diff(model.predict_interval(x)).mean() == pytest.approx(width, rel=0.2)


def test_an_interval_passes_zero_if_a_validation_target_did(random, brief):
    x = random.random((400, 1))
    model = TabularRegressor(brief, random_state=0)
    model.fit(x[:200], x[:200, 0], X_val=x[200:], y_val=(y := x[200:, 0] - random.random(200)))
    low, high = model.predict_interval(x[200:]).T
    assert ((low <= y) & (y <= high)).mean() > 0.85


def test_weights_move_the_probabilities(random, brief):
    x, y = random.normal(size=(600, 1)), np.arange(600) % 4 == 0
    weighted = TabularClassifier(brief, random_state=0).fit(x, y, np.where(y, 9.0, 1))
    balanced = TabularClassifier(brief, random_state=0, class_weight="balanced").fit(x, y)
    assert weighted.predict_proba(x)[:, 1].mean() == pytest.approx(0.75, abs=0.04)
    assert balanced.predict_proba(x)[:, 1].mean() == pytest.approx(0.5, abs=0.04)


def test_rows_of_no_weight_leave_no_trace(pd, random, brief, tmp_path):
    days = pd.date_range("2020", periods=300, freq="7h", tz="Europe/Paris")
    frame = pd.DataFrame(
        {"word": random.choice([*"abcdefghijk"], 300), "day": days, "id": range(300)}
    )
    frame["size"], groups = (y := random.normal(size=300)), random.integers(0, 50, 300)
    frame.loc[:59, ["word", "day", "id", "size"]] = "secret", days[0].replace(year=1990), 0, np.inf
    model = TabularRegressor(brief, random_state=0)
    with pytest.warns(UserWarning, match="'id' looks like an identifier"):
        expected = model.fit(frame[60:], y[60:], groups=groups[60:]).predict_interval(frame[60:])
    with pytest.warns(UserWarning, match="'id' looks like an identifier"):
        model.fit(frame, y, np.arange(300) >= 60, groups=groups)
    np.testing.assert_array_equal(model.predict_interval(frame[60:]), expected)
    model.save(path := tmp_path / "model.safetensors")
    assert b"secret" not in path.read_bytes()


@pytest.mark.parametrize("kind", [TabularRegressor, xpnn.MLPRegressor])
def test_a_target_of_times_is_refused(pd, kind):
    spans = pd.Series(pd.to_timedelta([1, None, 3], "D"))
    for y in spans, spans.to_frame(), spans.to_numpy(), spans + pd.Timestamp("2020", tz="UTC"):
        with pytest.raises(ValueError, match="y holds dates or durations"):
            kind().fit(np.eye(3), y)


def test_a_fault_in_the_validation_rows_is_said_to_be_there():
    with pytest.raises(ValueError, match=r"y_val: .*'c'"):
        TabularClassifier().fit(np.eye(2), ["a", "b"], X_val=np.eye(2), y_val=["a", "c"])


def test_a_class_of_two_rows_is_learnt(random, brief):
    x = np.vstack([random.normal(size=(400, 2)), [[6, 6], [6, 7]]])
    y = np.append(x[:400, 0] > 0, [2, 2])
    assert TabularClassifier(brief, random_state=0).fit(x, y).predict([[6, 6.5]]) == 2


def test_degenerate_tables_give_a_model(pd, brief):
    frame = pd.DataFrame({"same": 1.0, "gaps": np.nan, "word": "a"}, range(10))
    classifier, regressor = TabularClassifier(brief), TabularRegressor(brief, random_state=0)
    assert classifier.fit(frame, ["only"] * 10).predict_proba(frame).tolist() == [[1]] * 10
    assert not classifier.feature_importances_.any()
    np.testing.assert_allclose(regressor.fit(frame, np.arange(10)).predict(frame), 4.5, atol=2)
    assert regressor.fit(frame, [0.1] * 10).predict(frame).tolist() == [0.1] * 10


CHECKED_IN_BOTH = "regressors_int", "equivalence_on_dense", "subset_invariance", "1sample"
OF_MANY_FITS = "sparse", "dtype", "readonly", "_train", "not_an_array", "classifiers_classes"


@pytest.mark.parametrize("kind", [TabularClassifier, TabularRegressor])
def test_scikit_learns_checks(kind, brief):
    """Each fit traces anew, so the slowest checks and the repeats wait for XPNN_ALL_CHECKS."""
    for estimator, check in estimator_checks_generator(kind(brief)):
        name = check.func.__name__
        is_chosen = kind is TabularClassifier or any(word in name for word in CHECKED_IN_BOTH)
        is_chosen &= not any(word in name for word in OF_MANY_FITS)
        if is_chosen or os.environ.get("XPNN_ALL_CHECKS"):
            with contextlib.suppress(SkipTest):
                check(estimator)
