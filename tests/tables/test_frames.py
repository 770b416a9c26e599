import datetime
import enum
import io
from decimal import Decimal

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tests.tables.support import fitted
from xpnn import MLPClassifier, MLPRegressor

ROWS = 200


@pytest.fixture
def frame(pd):
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "size": random.normal(50, 10, ROWS),
            "colour": random.choice(["red", "green", None], ROWS),
            "grade": pd.Categorical(random.choice([10, 20], ROWS)),
            "count": pd.array(random.choice([1, 2, 3, None], ROWS), "Int64"),
            "flag": pd.array(random.choice([True, False, None], ROWS), "boolean"),
            "plain": random.random(ROWS) < 0.5,
        }
    )


def test_the_encoding(frame, pd):
    mlp = fitted(frame)
    expected = {
        "size": frame["size"],
        "count": frame["count"].fillna(frame["count"].median()),
        "flag": frame["flag"].astype("Float64").fillna(frame["flag"].median()),
        "plain": frame["plain"],
        "count is missing": frame["count"].isna(),
        "flag is missing": frame["flag"].isna(),
        "colour=green": frame["colour"] == "green",
        "colour=red": frame["colour"] == "red",
        "colour is missing": frame["colour"].isna(),
        "grade=10": frame["grade"] == 10,
        "grade=20": frame["grade"] == 20,
    }
    assert list(mlp.encoded_feature_names_) == list(expected)
    assert list(mlp.feature_names_in_) == list(frame)
    assert_array_equal(mlp.encode(frame), pd.DataFrame(expected).astype(float))
    assert_allclose(mlp.network_.predict(mlp.encode(frame))[:, 0], mlp.predict(frame))


def test_categories_and_gaps_are_learnt_from(frame):
    y = (frame["colour"] == "red") ^ frame["count"].isna()
    with sklearn.config_context(transform_output="pandas"):
        assert MLPClassifier(random_state=0).fit(frame, y).score(frame, y) > 0.97


def test_each_row_predicts_the_same_after_a_trip_through_csv(frame, pd):
    """A reader guesses other types for one row than for the whole table."""
    mlp = fitted(frame)
    rows = [pd.read_csv(io.StringIO(frame[i : i + 1].to_csv(index=False))) for i in range(30)]
    assert_allclose([mlp.predict(row)[0] for row in rows], mlp.predict(frame[:30]))


def test_new_categories_and_new_gaps(frame):
    mlp = fitted(frame)
    with pytest.warns(UserWarning, match="'mauve' in 1 row.*'size' holds a gap") as caught:
        row = mlp.encode(frame[:1].assign(colour="mauve", size=np.nan))[0]
    assert len(caught) == 1
    encoded = dict(zip(mlp.encoded_feature_names_, row, strict=True))
    assert encoded["size"] == frame["size"].median()
    assert not any(value for name, value in encoded.items() if name.startswith("colour"))


def test_numbers_held_as_text_or_objects(pd):
    numbers = pd.DataFrame({"a": [1.5, np.nan, 3, 4], "b": [1.0, 2, np.nan, 4]})
    messy = pd.DataFrame({"a": ["1.5", "?", " 3", "4"], "b": [1, Decimal(2), None, 4.0]})
    assert_array_equal(fitted(messy).predict(messy), fitted(numbers).predict(numbers))


def test_many_categories_stay_sparse(pd):
    frame = pd.DataFrame({"postcode": [f"{i % 400:05}" for i in range(2000)], "age": range(2000)})
    encoded = fitted(frame).encode(frame)
    assert sparse.issparse(encoded)
    assert encoded.shape == (2000, 401)


def test_float32_stays_float32(frame):
    single = frame[["size", "colour", "plain"]].astype({"size": np.float32})
    assert fitted(single).predict(single).dtype == np.float32


DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(day % 9) for day in range(ROWS)]
UNUSABLE = {
    "identifier": ([f"user-{i}" for i in range(ROWS)], "identifier"),
    "text": ([f"it came on day {i % 150}" for i in range(ROWS)], "free text"),
    "datetime": (np.array(DAYS, "datetime64[s]"), "dates"),
    "date": (DAYS, "dates"),
    "date as text": ([str(day) for day in DAYS], "dates"),
    "typo": (["12 kg", *map(str, range(ROWS - 1))], "'12 kg'"),
    "prices": ([f"${i % 50},000" for i in range(ROWS)], "numbers written as"),
    "lists": ([[i] for i in range(ROWS)], "neither numbers nor labels"),
    "infinity": ([np.inf] * ROWS, "infinity"),
}


@pytest.mark.parametrize("case", UNUSABLE)
def test_an_unusable_column_is_named(frame, case):
    values, cause = UNUSABLE[case]
    with pytest.raises(ValueError, match=f"column 'extra'.*{cause}"):
        fitted(frame.assign(extra=values))


@pytest.mark.parametrize("name", ["id", "customer_ID", "PassengerId", "Unnamed: 0"])
def test_a_numeric_identifier_is_named(frame, name):
    with pytest.raises(ValueError, match=f"column '{name}' looks like an identifier"):
        fitted(frame.assign(**{name: range(ROWS)}))
    usable = frame.assign(**{name: np.arange(ROWS) % 7, "paid": range(ROWS)})
    assert {name, "paid"} < set(fitted(usable).encoded_feature_names_)


def test_a_stream_learns_declared_categories_that_come_late(pd):
    towns = pd.DataFrame({"town": pd.Categorical(["Ayr", "Rye"] * 100 + ["Ely"] * 100)})
    y = towns["town"].map({"Ayr": 1.0, "Rye": 2.0, "Ely": 9.0}).astype(float)
    mlp = MLPRegressor(learning_rate_init=0.02, random_state=0).partial_fit(towns[:200], y[:200])
    shape = mlp.coefs_[0].shape
    with pytest.warns(UserWarning, match="never saw.*'Ely' in 100 rows"):
        assert not mlp.encode(towns)[200:].any()
    for _ in range(100):
        mlp.partial_fit(towns, y)
    assert mlp.coefs_[0].shape == shape == (3, 100)
    assert mlp.score(towns, y) > 0.99


def test_a_category_with_no_weight_is_unseen(frame):
    mlp = MLPRegressor(max_iter=2).fit(frame, np.arange(ROWS), frame["colour"] != "red")
    with pytest.warns(UserWarning, match="never saw.*'colour' holds 'red'"):
        mlp.predict(frame)


def test_words_for_nothing_alone_are_not_joined_in_silence(pd):
    frame = pd.DataFrame({"pool": ["None", "?"] * 5})
    with pytest.warns(UserWarning, match=r"'pool': 'None' = '\?'"):
        assert list(fitted(frame).encoded_feature_names_) == ["pool is missing"]
    assert list(fitted(frame.astype("category")).encoded_feature_names_) == ["pool=?", "pool=None"]


def test_text_in_a_numeric_column_at_prediction_is_named(frame):
    with pytest.raises(ValueError, match=r"column 'size'.*'large'"):
        fitted(frame).predict(frame.assign(size="large"))


@pytest.mark.parametrize("names", [list("abcdef"), list(range(6))])
def test_renamed_reordered_or_missing_columns_are_refused(frame, names):
    frame.columns = names
    mlp = fitted(frame)
    renamed = frame.rename(columns={names[0]: names[0] * 2 or 9})
    for changed in (renamed, frame[names[::-1]], frame[names[1:]]):
        with pytest.raises(ValueError, match=r"names|features"):
            mlp.predict(changed)


def test_an_array_after_a_frame_warns_and_is_read_by_position(frame):
    mlp = fitted(frame)
    with pytest.warns(UserWarning, match="feature names"):
        assert_allclose(mlp.predict(frame.to_numpy()), mlp.predict(frame))


Colour = enum.Enum("Colour", "RED GREEN")
LABELS = [
    ["no", "yes"],
    [False, True],
    [-1.0, 7.0],
    [1, "one"],
    list(Colour),
    DAYS[:2],
    np.array(DAYS[:2], "datetime64[D]"),
    np.array([3, 200], np.uint8),
]


@pytest.mark.parametrize("pair", LABELS, ids=str)
def test_labels_come_back_as_they_went_in(pair):
    x, y = [[0], [1]] * 5, [pair[0], pair[1]] * 5
    mlp = MLPClassifier(solver="lbfgs", random_state=0).fit(x, y)
    assert list(mlp.predict(x)) == y
    assert mlp.score(x, y) == 1
    if isinstance(pair, np.ndarray):
        assert mlp.predict(x).dtype == pair.dtype


@pytest.mark.parametrize("dtype", ["category", "string", "boolean", "Int64", object])
def test_labels_in_a_series(pd, dtype):
    x, y = [[0], [1]] * 5, pd.Series([0, 1] * 5).astype(dtype)
    mlp = MLPClassifier(solver="lbfgs", random_state=0).fit(x, y)
    assert list(mlp.predict(x)) == list(y)
    assert mlp.score(x, y) == 1
    with pytest.raises(ValueError, match=r"NaN|missing"):
        mlp.fit(x, y.where(y.index > 0))


@pytest.mark.parametrize("kind", [MLPClassifier, MLPRegressor])
def test_torch_tensors_are_read_as_arrays(torch, kind):
    x, y = np.random.default_rng(0).normal(size=(60, 4)), np.arange(60) % 3
    expected = kind(max_iter=2, random_state=0).fit(x, y).predict(x)
    tensor = torch.tensor(x, requires_grad=True)
    found = kind(max_iter=2, random_state=0).fit(tensor, torch.tensor(y)).predict(tensor)
    assert_array_equal(found, expected)


@pytest.mark.parametrize("values", ["01 02 2A", "1.50 2.50 other", "TRUE false unknown"])
def test_categories_are_known_when_a_file_reader_gives_them_another_type(pd, values):
    def read(lines):
        return pd.read_csv(io.StringIO("\n".join(["code", *lines])))

    whole, part = read(values.split() * 10), read(values.split()[:2])
    assert part["code"].dtype.kind in "bif"
    mlp = MLPRegressor(tol=1.0).fit(whole, np.arange(30))
    assert (mlp.encode(part) == mlp.encode(whole[:2])).all()


def test_a_number_that_could_be_two_categories_is_refused(pd):
    frame = pd.DataFrame({"code": pd.Categorical(["01", "001", "x"] * 10)})
    mlp = MLPRegressor(tol=1.0).fit(frame, np.arange(30))
    with pytest.raises(ValueError, match=r"'code' holds 1, which could be"):
        mlp.predict(pd.DataFrame({"code": [1]}))


def test_dicts_are_rows_after_a_fit_on_a_frame(frame):
    mlp, rows = fitted(frame), frame[frame.columns[::-1]].assign(extra=1).to_dict("records")
    assert_allclose(mlp.predict(rows), mlp.predict(frame))
    assert_allclose(mlp.predict(rows[0]), mlp.predict(frame[:1]))
