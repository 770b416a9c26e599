"""pandas, polars and Arrow give the same results."""

import datetime
from decimal import Decimal

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import run_python
from tests.tables.support import declared, fitted, frame_of
from xpnn.backend.arrays import as_real_array
from xpnn.tables.encoder import TableEncoder

EXPECTED = {
    "size": [1.5, 2.75, 2.75, 4],
    "count": [1, 2, 2, 7],
    "flag": [1, 0, 1, 1],
    "price": [0.25, 1, 3, 1],
    "size is missing": [0, 1, 1, 0],
    "count is missing": [0, 0, 1, 0],
    "flag is missing": [0, 0, 0, 1],
    "price is missing": [0, 0, 0, 1],
    "town=Ayr": [0, 1, 0, 0],
    "town=Rye": [1, 0, 0, 1],
    "town is missing": [0, 0, 1, 0],
    "shop=1": [0, 1, 0, 0],
    "shop=2": [1, 0, 1, 0],
    "shop is missing": [0, 0, 0, 1],
}
MATRIX = np.transpose(list(EXPECTED.values()))


def homes(library, repeats=1):
    return frame_of(
        library,
        size=[1.5, np.nan, None, 4.0] * repeats,
        town=["Rye", "Ayr", None, "Rye"] * repeats,
        count=[1, 2, None, 7] * repeats,
        flag=[True, False, True, None] * repeats,
        shop=declared(library, ["2", "1", "2", None] * repeats, ["2", "1"]),
        price=[Decimal("0.25"), Decimal("1.00"), Decimal("3.00"), None] * repeats,
    )


@pytest.mark.parametrize("repeats", [1, 100, 1300])  # each size is read in another way
def test_fit_on_one_library_and_encode_any(library, pd, pl, pa, repeats):
    matrix, encoder = TableEncoder.fit(homes(library, repeats))
    assert encoder.names() == list(EXPECTED)
    assert_array_equal(matrix, np.tile(MATRIX, (repeats, 1)))
    for other in pd, pl, pa:
        assert_array_equal(encoder.transform(homes(other, repeats)), matrix)


def test_other_storage_of_the_same_table(pd, pl, pa):
    arrow, polars = homes(pa), homes(pl)
    others = pl.DataFrame({"other": ["shares", "the", "categories"]}).cast(pl.Categorical)
    for frame in (
        arrow.to_batches()[0],
        pa.concat_tables([arrow[:1], arrow[1:]]),
        arrow.set_column(4, "shop", pa.array([2, 1, 2, None]).dictionary_encode()),
        arrow.to_pandas(types_mapper=pd.ArrowDtype),
        polars.to_arrow(),
        polars.cast({"shop": others["other"].dtype, "count": pl.UInt8}),
        homes(pd).convert_dtypes(),
        homes(pd).astype(dict.fromkeys(["size", "town", "count"], object)),
    ):
        matrix, encoder = TableEncoder.fit(frame)
        assert encoder.names() == list(EXPECTED)
        assert_array_equal(matrix, MATRIX)
        assert_array_equal(encoder.transform(frame), MATRIX)


@pytest.mark.parametrize("kind", [xpnn.MLPRegressor, xpnn.LinearRegression, xpnn.Network])
def test_the_unnamed_index_of_pandas_is_no_column(pd, pl, pa, kind):
    def trained(x):
        if kind is xpnn.Network:
            network = kind([xpnn.FCLayer(2, 1)], "mse", seed=0)
            network.fit(x, y, verbose=False)
            return network
        model = kind() if kind is xpnn.LinearRegression else kind(max_iter=2, random_state=0)
        assert list(model.fit(x, y).feature_names_in_) == ["a", "b"]
        assert model.n_features_in_ == 2
        return model

    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["a", "b"])
    frame, y = frame.sort_values("a"), np.arange(30.0)
    table, expected = pa.Table.from_pandas(frame), trained(frame).predict(frame)
    assert table.column_names[-1] == "__index_level_0__"
    for other in table, table.to_batches()[0], pl.from_arrow(table):
        assert_allclose(trained(other).predict(frame), expected)
        assert_allclose(trained(frame).predict(other), expected)


@pytest.mark.parametrize("repeats", [1, 300])
def test_unused_entries_of_a_dictionary_in_pandas_are_unseen(pd, pa, repeats):
    table = frame_of(pa, c=declared(pa, ["b", None, "d"] * repeats, [*"abcd"]))
    frame = table.to_pandas(types_mapper=pd.ArrowDtype)
    matrix, encoder = TableEncoder.fit(frame)
    assert encoder.names() == ["c=b", "c=d", "c is missing"]
    assert_array_equal(matrix, TableEncoder.fit(table)[0])
    assert_array_equal(encoder.transform(frame), matrix)
    with pytest.warns(UserWarning, match="'c' in 1 row"):
        encoder.transform(frame_of(pd, c=["c"]))


def test_a_frame_of_sparse_columns_stays_sparse_and_keeps_its_names(pd):
    frame = pd.DataFrame({"a": [0, 2, np.nan], "b": [0, 0, 1]}).astype(pd.SparseDtype(float, 0))
    mlp = fitted(frame)
    assert list(mlp.encoded_feature_names_) == ["a", "b", "a is missing"]
    assert mlp.encode(frame).toarray().tolist() == [[0, 0, 0], [2, 0, 0], [1, 1, 1]]


def test_objects_of_mixed_types(pd):
    values = ["a"] * 150 + [2, 2.0, None, pd.NA, np.nan, pd.NaT, 2.5]
    matrix, encoder = TableEncoder.fit(frame_of(pd, c=values))
    counts = dict(zip(encoder.names(), matrix.sum(axis=0), strict=True))
    assert counts == {"c=2": 2, "c=2.5": 1, "c=a": 150, "c is missing": 4}


@pytest.mark.parametrize(
    ("name", "absent"), [("pandas", "pyarrow polars"), ("polars", "pandas pyarrow")]
)
def test_one_library_needs_no_other(optional, name, absent):
    optional(name)
    done = run_python(f"""
        import sys
        sys.modules.update(dict.fromkeys({absent.split()}))
        from xpnn.tables.encoder import TableEncoder
        assert "{name}" not in sys.modules
        from {name} import DataFrame
        frame = DataFrame({{"a": [1, None] * 3000, "b": ["x", None] * 3000}})
        matrix, encoder = TableEncoder.fit(frame)
        print(matrix[:2].tolist(), encoder.transform(frame[1:2]).tolist())
    """)
    gaps = [1.0, 1.0, 0.0, 1.0]
    assert done.stdout.strip() == f"{[[1.0, 0.0, 1.0, 0.0], gaps]} {[gaps]}", done.stderr


def test_the_encoder_finds_columns_by_name(library):
    encoder = TableEncoder.fit(frame_of(library, a=[1, 2], b=["x", "y"]))[1]
    served = frame_of(library, extra=[0], b=["y"], a=[5])
    assert encoder.transform(served).tolist() == [[5, 0, 1]]
    with pytest.raises(ValueError, match=r"lacks columns .*'b'"):
        encoder.transform(frame_of(library, a=[5], c=["y"]))


ESTIMATORS = [xpnn.MLPRegressor, xpnn.LinearRegression, xpnn.Perceptron, xpnn.SelfOrganizingMap]


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_estimators_refuse_other_columns(library, kind):
    a, b = [1.0, 2.0], [4.0, 3.0]
    model = kind().fit(frame_of(library, a=a, b=b), [0, 1])
    assert list(model.feature_names_in_) == ["a", "b"]
    for columns, cause in (
        ({"b": b, "a": a}, "same order"),
        ({"a": a, "c": b}, "unseen at fit time:\n- c"),
        ({"a": a}, "now missing:\n- b"),
    ):
        with pytest.raises(ValueError, match=cause):
            model.predict(frame_of(library, **columns))


@pytest.mark.parametrize("kind", ESTIMATORS)
@pytest.mark.parametrize("labels", [[7, 3], [("a", 1), ("a", 2)]], ids=str)
def test_labels_that_are_not_text_are_checked_too(pd, kind, labels):
    frame = pd.DataFrame([[1.0, 4.0], [2.0, 3.0]], columns=labels)
    model = kind().fit(frame, [0, 1])
    assert_array_equal(model.predict(frame), model.predict(frame.to_numpy()))
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame.iloc[:, ::-1])


def test_a_classical_estimator_reads_an_unnamed_frame_by_position(pd):
    rows = [[1.0, 4.0], [2.0, 3.0], [0.0, 0.0]]
    model = xpnn.LinearRegression().fit(pd.DataFrame(rows, columns=["a", "b"]), [1, 2, 0])
    with pytest.warns(UserWarning, match="feature names"):
        assert_allclose(model.predict(pd.DataFrame(rows)), [1, 2, 0], atol=1e-9)


def test_a_frame_with_no_rows_is_refused(library):
    empty = homes(library)[:0]
    for call in fitted, fitted(homes(library)).predict:
        with pytest.raises(ValueError, match="0 sample"):
            call(empty)


def test_repeated_names_are_refused(pd, pa):
    for frame in pd.DataFrame([[1, 2]], columns=[*"aa"]), pa.table([[1], [2]], names=[*"aa"]):
        with pytest.raises(ValueError, match="several columns are named 'a'"):
            fitted(frame)


@pytest.mark.parametrize("kind", ESTIMATORS[:2])
def test_a_lazy_frame_is_refused(pl, kind):
    with pytest.raises(TypeError, match=r"collect\(\)"):
        kind().fit(pl.LazyFrame({"a": [1, 2]}), [0, 1])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([datetime.datetime(2020, 1, 1)] * 12, "dates"),
        ([datetime.timedelta(1)] * 12, "dates"),
        (["2020-01-01", "NA"] * 6, "dates"),
        (["09:30:00"] * 12, "dates or times"),
        ([[1]] * 12, "neither numbers nor labels"),
        ([{"a": 1}] * 12, "neither numbers nor labels"),
        ([*"abcdefghijkl"], "identifier"),
        (["1", "-inf"] * 6, "infinity"),
    ],
)
def test_refusals_are_alike(library, values, cause):
    with pytest.raises(ValueError, match=f"column 'c'.*{cause}"):
        TableEncoder.fit(frame_of(library, c=values))


def series_of(pl, pa, values):
    return pl.Series(values), pa.array(values), pa.chunked_array([values[:1], values[1:]])


@pytest.mark.parametrize(
    ("kind", "y"),
    [
        (xpnn.MLPRegressor, [1.0, 2.0, 4.0, 0.0]),
        (xpnn.LinearRegression, [1, 2, 4, 0]),
        (xpnn.MLPClassifier, ["no", "yes", "yes", "no"]),
        (xpnn.MLPClassifier, [True, False, True, True]),
    ],
)
def test_targets_and_weights_may_be_series(pl, pa, kind, y):
    def trained(y, weights):
        settings = {} if kind is xpnn.LinearRegression else {"random_state": 0, "max_iter": 5}
        model = kind(**settings).fit(x, y, weights)
        return list(model.predict(x)), model.score(x, y, weights)

    x, weights = [[0], [1], [3], [4]], [1, 5, 2, 1]
    for pair in zip(series_of(pl, pa, y), series_of(pl, pa, weights), strict=True):
        assert trained(*pair) == trained(y, weights)
    for gapped in series_of(pl, pa, [*y[:3], None]):
        with pytest.raises(ValueError, match=r"NaN|missing"):
            trained(gapped, None)


def test_a_null_among_dictionary_labels_is_refused(pa):
    y = pa.chunked_array([pa.array(["a", "b", None]).dictionary_encode()])
    with pytest.raises(ValueError, match="missing"):
        xpnn.MLPClassifier().fit([[0], [1], [2]], y)


@pytest.mark.parametrize(
    ("name", "method"),
    [("LinearRegression", "predict"), ("Perceptron", "predict"), ("HebbianLearner", "transform")],
)
def test_classical_estimators_take_any_frame(library, name, method):
    def answer(x, y):
        model = getattr(xpnn, name)()
        model.set_params(**dict.fromkeys({"random_state"} & set(model.get_params()), 0))
        return getattr(model.fit(x, y), method)(x)

    columns = {"a": [1, 5, 2, 9], "b": [True, False, False, True], "c": [*map(Decimal, "3142")]}
    y, array = [0, 1, 0, 1], np.array([*columns.values()], float).T
    series = frame_of(library, y=y)["y"]
    assert_allclose(answer(frame_of(library, **columns), series), answer(array, y), atol=1e-9)
    with pytest.raises(ValueError, match="NaN"):
        answer(frame_of(library, a=[1, 5, 2, 9], b=[True, None, False, True]), y)


def test_a_network_reads_nulls_as_nan(pl, pa):
    columns = {"a": [1, None], "b": [None, True], "c": [Decimal("0.5"), None]}
    expected = np.array([[1, np.nan, 0.5], [np.nan, 1, np.nan]])
    for frame in pl.DataFrame(columns), pa.table(columns), pa.record_batch(columns):
        assert_array_equal(as_real_array(frame, "x"), expected)
        for place, name in enumerate(columns):
            assert_array_equal(as_real_array(frame[name], "x"), expected[:, place])
    single = as_real_array(pl.DataFrame(np.float32([[1, 2], [3, 4]])), "x")
    assert (single.dtype, single.flags.c_contiguous) == (np.float32, True)
    assert as_real_array(pa.array([[1, 2], [3, 4]]), "x").tolist() == [[1, 2], [3, 4]]
    with pytest.raises(TypeError, match="'day' holds dates"):
        as_real_array(pl.DataFrame({"a": [1], "day": [datetime.date(2020, 1, 1)]}), "x")
    with pytest.raises(ValueError, match="x must be a rectangular array of numbers"):
        as_real_array(pa.table({"a": ["word"]}), "x")
