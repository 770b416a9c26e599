"""An estimator comes back whole from a model file, and a bad file is refused."""

import contextlib
import copy
import datetime as dt
import enum
import pickle
import pickletools
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

import xpnn
from tests.io.estimators import FRAME, LABELS, ROWS, X, Y, quick, tabular
from tests.io.test_bad_files import parts, refused, rewrite
from xpnn import MLPClassifier, MLPRegressor, ModelFileError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TABULAR = ["TabularRegressor", "TabularClassifier"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def reloaded(model, path, **options):
    model.save(path)
    return xpnn.load(path, **options)


def test_a_frames_encoding_and_the_settings_are_kept_and_training_goes_on(optional, path):
    frame = optional("pandas").DataFrame(FRAME).drop(columns="sold")
    frame["shop"] = [f"é{row % 70}" for row in range(ROWS)]
    frame = frame.astype({"shop": "category"})
    weights, random = {"low": 2.0}, np.random.RandomState(0)
    model = quick(MLPClassifier, solver="adam", class_weight=weights, random_state=random)
    twin = reloaded(model.fit(frame, LABELS), path)
    assert type(twin) is MLPClassifier
    assert repr(twin.get_params() | {"random_state": 0}) == repr(
        model.get_params() | {"random_state": 0}
    )
    assert_array_equal(twin.feature_names_in_, model.feature_names_in_, strict=True)
    for each in (model, twin):
        each.partial_fit(frame, LABELS)
    assert twin.loss_curve_ == model.loss_curve_
    assert_allclose(twin.predict_proba(frame), model.predict_proba(frame), rtol=1e-12)


DAYS = [dt.date(2024, 1, 1), dt.date(2024, 1, 2)]


@pytest.mark.parametrize(
    "pair",
    [["a", "bé"], [False, True], [1, "1"], DAYS, np.array(DAYS, "M8[D]"), np.array([b"a", b"b"])],
    ids=str,
)
def test_labels_keep_their_type(path, pair):
    y = [pair[0], pair[1]] * (ROWS // 2)
    model = quick(MLPClassifier).fit(X, y)
    assert_array_equal(reloaded(model, path).predict(X), model.predict(X), strict=True)


def test_sparse_labels_and_edited_weights(path):
    model = quick(MLPClassifier).fit(X, sparse.csr_array(X > 0))
    model.intercepts_[-1] += 100
    assert reloaded(model, path).predict(X).toarray().all()


class Own(MLPRegressor):
    pass


def test_a_subclass_must_be_supplied(path):
    model = quick(Own).fit(X, Y)
    assert type(reloaded(model, path, custom=[Own], device="cpu")) is Own
    refused(path, "needs code of yours.*Own")


def test_what_cannot_be_saved_says_so(path):
    for method in (MLPRegressor().save, xpnn.TabularRegressor().export_onnx):
        with pytest.raises(NotFittedError):
            method(path)
    colours = list(enum.Enum("Colour", "RED GREEN")) * (ROWS // 2)
    with pytest.raises(TypeError, match=r"cannot save classes_.*Colour"):
        quick(MLPClassifier).fit(X, colours).save(path)
    assert not path.exists()


@pytest.mark.parametrize("kind", TABULAR)
def test_tabular_estimators(path, kind):
    model = tabular(kind)
    method = "predict_proba" if hasattr(model, "classes_") else "predict_interval"
    content = pickle.dumps(model)
    for twin in (reloaded(model, path), pickle.loads(content), copy.deepcopy(model)):
        assert twin.get_params() == model.get_params()
        assert_array_equal(twin.feature_importances_, model.feature_importances_)
        assert_allclose(getattr(twin, method)(FRAME), getattr(model, method)(FRAME), 1e-4, 1e-6)
    texts = {arg for _, arg, _ in pickletools.genops(content) if isinstance(arg, str)}
    assert {text for text in texts if text.startswith("xpnn")} == {"xpnn.stored"}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"estimator": "load"}, "unknown estimator 'load'"),
        ({"estimator": {"function": "numpy.exp"}}, "names no estimator"),
        ({"attributes": {"predict": {"function": "numpy.exp"}}}, "has a value for 'predict'"),
        ({"attributes": {"a": {"labels": ["a"], "of": "<U400000000"}}}, "labels of the dtype"),
        ({"attributes": {"n_features_in_": 4}}, "disagree"),
    ],
)
def test_a_hostile_description_is_refused(path, change, reason):
    quick(MLPRegressor).fit(X, Y).save(path)
    description, tensors = parts(path)
    attributes = description["attributes"] | change.get("attributes", {})
    rewrite(path, description | change | {"attributes": attributes}, tensors)
    refused(path, reason)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"supplied":"Member"', '"supplied":"Popen"', "unknown layer 'Popen'"),
        ('"members":{"list":[', '"members":{"list":[{"same":"0"},', "two uses for '0'"),
        ('"shares":', '"size":1000000000,"shares":', "size of its Quantity is too large"),
    ],
)
def test_a_hostile_ensemble_is_refused(path, old, new, reason):
    tabular("TabularRegressor").save(path)
    description, tensors = parts(path)
    description["form"]["layers"] = description["form"]["layers"].replace(old, new)
    rewrite(path, description, tensors)
    refused(path, reason)


@pytest.mark.parametrize("kind", ["MLPRegressor", "TabularClassifier"])
def test_a_tensor_of_another_shape_is_refused_or_is_harmless(optional, path, kind):
    frame = optional("pandas").DataFrame(FRAME)
    if kind == "MLPRegressor":
        frame = frame.drop(columns="sold")
    model = tabular(kind) if kind in TABULAR else quick(MLPRegressor, solver="adam").fit(frame, Y)
    model.save(path)
    description, tensors = parts(path)
    names = [name for name in tensors if tensors[name].size > 1 and "members.1" not in name]
    vital = [n for n in names if re.search(r"scaling|slots|hidden.*weights|^model.weights", n)]
    assert len(vital) >= 3
    for name in names if kind == "MLPRegressor" else sorted({*vital, *names[::3]}):
        rewrite(path, description, tensors | {name: tensors[name][..., 1:].copy()})
        if name in vital:
            refused(path, "")
            continue
        # A short lookup table shows only when its end is reached.
        with contextlib.suppress(ModelFileError, IndexError):
            assert xpnn.load(path).predict(frame).shape == (ROWS,)
