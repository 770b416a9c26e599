"""Estimators in ONNX Runtime, from raw columns, against their own `predict`."""

import datetime as dt
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tests.io.estimators import FRAME, LABELS, ROWS, X, Y, quick, tabular
from xpnn import MLPClassifier, MLPRegressor
from xpnn.estimators.mlp.settings import ACTIVATIONS
from xpnn.tables.coding import Coder

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DTYPES = {"tensor(double)": np.float64, "tensor(float)": np.float32}


def session_of(optional, content):
    optional("onnx").checker.check_model(content, full_check=True)
    runtime = optional("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def run(session, x):
    def given(port):
        values = x[port.name] if len(port.shape) == 1 else x
        if port.type in DTYPES:
            return np.asarray(values, DTYPES[port.type])
        return np.array(["" if v is None or v != v else str(v) for v in values], object)

    return session.run(None, {port.name: given(port) for port in session.get_inputs()})


@pytest.fixture
def check(optional, tmp_path):
    def check(model, *tables, tolerance=1e-9):
        model.export_onnx(tmp_path / "model.onnx")
        session = session_of(optional, (tmp_path / "model.onnx").read_bytes())
        for x in tables:
            answers = run(session, x.toarray() if sparse.issparse(x) else x)
            expected = model.predict(x)
            if hasattr(model, "classes_"):
                assert_array_equal(answers.pop(0), expected)
                expected = model.predict_proba(x)
            assert_allclose(answers[0], expected, tolerance, tolerance, strict=True)
        return session

    return check


@pytest.fixture
def pd(optional):
    return optional("pandas")


FAR = np.vstack([X, X[:3] * 1e4, np.full((1, 3), np.nan)])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-9)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(check, activation, dtype, tolerance):
    model = quick(MLPRegressor, activation=activation).fit(X.astype(dtype), Y)
    check(model, FAR.astype(dtype), tolerance=tolerance)


@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "huber", "poisson"])
def test_every_loss_with_one_output_and_several(check, loss, scale):
    for y in (Y, np.c_[Y, Y * Y]):
        check(quick(MLPRegressor, loss=loss, scale=scale).fit(X, y), FAR if scale else X, X[:1])


@pytest.mark.parametrize(
    "y",
    [LABELS, Y > 17, (Y // 4).astype(np.uint8), Y // 20, ["one"] * ROWS, np.c_[Y > 15, Y > 19] * 1],
    ids=["text", "bool", "uint8", "float", "one class", "multilabel"],
)
def test_labels_are_inside(check, y):
    check(quick(MLPClassifier).fit(X, y), FAR)


def test_other_labels_are_given_as_text_unless_two_are_alike(optional):
    days = [dt.date(2024, 1, 1 + (y > 17)) for y in Y]
    model = quick(MLPClassifier).fit(X, days)
    labels = run(session_of(optional, model._to_onnx()), X)[0]
    assert labels.tolist() == list(map(str, model.predict(X)))
    with pytest.raises(ValueError, match="as text, two are alike"):
        quick(MLPClassifier).fit(X, [1, "1"] * (ROWS // 2))._to_onnx()


def test_sparse_rows_and_arrays_of_objects(check):
    x = sparse.csr_array(np.where(X > 0.5, X, 0))
    check(quick(MLPRegressor).fit(x, Y), x)
    model = quick(MLPRegressor).fit(np.array([FRAME["area"], FRAME["town"]], object).T, Y)
    assert [port.name for port in check(model).get_inputs()] == ["x0", "x1"]


NEW = {
    "area": [None, 1e9, 50, 60, 70, 80],
    "town": [" RYE ", "ely", None, "n/a", "\tDeal", "Ayr"],
    "label": [3, 7, 8, None, 3, 3],
    "Cast_0_0": [True, False, None, True, True, True],
    "sold": ["2031-02-28", "", "1969-12-31T23:59:59.5", " 2024-02-29 07:05 ", "NaT", None],
}


def test_a_frame_with_gaps_other_spellings_and_new_values(check, pd):
    frame, new = (pd.DataFrame(columns).drop(columns="sold") for columns in (FRAME, NEW))
    model = quick(MLPClassifier).fit(frame.astype({"label": "category"}), LABELS)
    session = check(model, frame, new, new[:1], new[2:3])
    assert [port.name for port in session.get_inputs()] == list(frame)
    assert [port.name for port in session.get_outputs()] == ["output_label", "probabilities"]
    with pytest.raises(Exception, match="holds infinity"):
        run(session, new.assign(area=math.inf))


def test_a_stream_whose_numbers_came_to_have_words(check, pd):
    model = quick(MLPRegressor, solver="adam")
    first = pd.DataFrame({"size": [1.0, 2.0, None], "late": [None] * 3})
    later = pd.DataFrame({"size": ["3.5", "big", None, "tiny"], "late": ["a", "7", "b", None]})
    model.partial_fit(first, [1, 2, 3]).partial_fit(later, [4, 5, 6, 7])
    check(model, first, later, later.assign(size=["-1e1", "huge", "n/a", " BIG"]))


@pytest.mark.parametrize("kind", ["TabularRegressor", "TabularClassifier"])
def test_tabular_estimators(check, pd, kind):
    session = check(tabular(kind), pd.DataFrame(FRAME), NEW, pd.DataFrame(NEW)[:1], tolerance=2e-5)
    assert [port.name for port in session.get_inputs()] == list(NEW)


def encoding(optional, columns, *declared):
    from xpnn.io.onnx.columns import coded
    from xpnn.io.onnx.estimator import finished

    matrix, coder = Coder.fit(columns, declared)
    ports, term = coded(coder, np.dtype(np.float32))
    session = session_of(optional, finished(ports, {"matrix": (term, matrix.shape[1])}))
    assert_allclose(run(session, columns)[0], matrix, rtol=0, atol=1e-9)
    return session, coder


def test_every_kind_of_time(optional):
    start, rows = dt.datetime(1899, 12, 1, 1, 2, 3), range(200)
    local = [start + dt.timedelta(days=401.37 * row) for row in rows]
    zones = [dt.timezone(dt.timedelta(minutes=90 * (row % 9 - 4))) for row in rows]
    zoned = [moment.replace(tzinfo=zone) for moment, zone in zip(local, zones, strict=True)]
    columns = {"local": local, "zoned": zoned, "clock": [moment.time() for moment in local]}
    session, coder = encoding(optional, columns)
    row = {"local": ["2024-02"], "zoned": ["2024-01-31T09:30Z"], "clock": ["9:30"]}
    assert_allclose(run(session, row)[0], coder.transform(row), rtol=0, atol=1e-9)
    for text in ("2023-02-29", "31/01/2024", "2024-01-31T09:30Z"):
        with pytest.raises(Exception, match="column 'local' must be written as 2024-01-31"):
            run(session, row | {"local": [text]})


def test_codes_of_every_type(optional):
    columns = {
        "long": [2**60, 2**60 + 1, 2**60],
        "fraction": np.array([0.1, np.nan, 2], np.float32),
        "alike": ["Mb", "MB", " MB"],
        "padded": ["01", "1", "NA"],
    }
    session, _ = encoding(optional, columns, *columns)
    assert [port.type[7:-1] for port in session.get_inputs()] == [
        "string",
        "double",
        *["string"] * 2,
    ]
    with pytest.raises(Exception, match="'alike' holds what could be any of several"):
        run(session, columns | {"alike": ["mb"] * 3})
    encoding(optional, np.array([[1, 0.5, 7], [2, np.nan, 7]]), 0, 2)
