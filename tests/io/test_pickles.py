"""A pickle holds a versioned form, and the first release's still open."""

import copy
import io
import lzma
import pickle

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.io.released import cases
from tests.io.released.cases import CASES, X, Y, answers
from tests.support import Holder, fit, mlp, regression
from xpnn import FCLayer, ModelFileError, Network, stored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # of short fits, and of spellings
RELEASED = pickle.loads(lzma.decompress(cases.FILE.read_bytes()))
CLASSICAL = "LinearRegression", "Perceptron", "HebbianLearner", "SelfOrganizingMap"


def names_in(content):
    """Of xpnn's classes and functions."""
    found = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Listing(io.BytesIO(content)).load()
    return {name for name in found if name.startswith("xpnn")}


@pytest.mark.parametrize("name", CASES)
def test_the_first_releases_predict_and_train_on_as_they_did(name):
    (content, expected), (_, x, y) = RELEASED[name], CASES[name]
    again = pickle.dumps(pickle.loads(content))
    for model in map(pickle.loads, (content, again)):
        assert_allclose(answers(model, x, y), expected, rtol=1e-4, atol=1e-5)
    assert names_in(again) <= {"xpnn.stored.blank", "xpnn.stored.layer"}


def test_the_first_releases_unfitted_ones():
    classifier, layer, perceptron = pickle.loads(RELEASED["unfitted"])
    assert (classifier.alpha, perceptron.eta0) == (2, 1)
    assert_array_equal(Network([layer], seed=0).layers[0].weights, mlp(2, 3).layers[0].weights)


@pytest.mark.parametrize("name", CASES)
def test_a_copy_goes_on_to_the_same_bits_and_names_no_internals(name, tmp_path):
    make, x, y = CASES[name]
    model = make()
    joblib.dump(model, tmp_path / "model")
    twins = pickle.loads(content := pickle.dumps(model)), joblib.load(tmp_path / "model", "r")
    twins += (copy.deepcopy(model),)
    expected = answers(model, x, y)
    for twin in twins:
        assert_array_equal(answers(twin, x, y), expected)
    assert names_in(content) <= {"xpnn.stored.blank", "xpnn.stored.layer"}


def test_a_stream_goes_on_alike_though_its_pickle_holds_no_row():
    model, drifting = (
        xpnn.MLPRegressor(hidden_layer_sizes=3, random_state=0),
        X + np.arange(120)[:, None] / 9,
    )
    model.partial_fit(drifting[:40], Y[:40]).partial_fit(drifting[40:45], Y[40:45])
    content = pickle.dumps(model)
    assert model._model.inputs.seen.waiting
    assert not any(row.tobytes() in content for row in drifting)
    twin = pickle.loads(content)
    for start in range(45, 120, 5):
        for each in (model, twin):
            each.partial_fit(drifting[start : start + 5], Y[start : start + 5])
    assert_array_equal(twin.predict(drifting), model.predict(drifting))


@pytest.mark.parametrize("name", CLASSICAL)
def test_so_do_the_classical_learners(name):
    model = getattr(xpnn, name)().fit(X, Y > 0)
    assert names_in(pickle.dumps(model)) == {"xpnn.stored.blank"}
    assert repr(vars(copy.deepcopy(model)).keys()) == repr(vars(model).keys())


@pytest.mark.parametrize("make", [mlp, xpnn.MLPRegressor, lambda: FCLayer(2, 2)])
def test_one_from_a_newer_release_is_refused(make, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(stored, "VERSION", stored.VERSION + 1)
        content = pickle.dumps(make())
    with pytest.raises(ModelFileError, match="from a newer xpnn"):
        pickle.loads(content)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_what_is_shared_stays_shared_even_in_a_circle(clone):
    holder = Holder([FCLayer(4, 2)])
    holder.net = net = Network([holder], "mse", seed=0)
    fit(net, *regression())
    its_holder, twin, part = clone([holder, net, Network(holder.inner)])
    assert twin.layers[0] is its_holder
    assert its_holder.net is twin
    assert part.layers[0] is its_holder.inner[0] is not holder.inner[0]
    assert fit(twin, *regression()).loss == fit(net, *regression()).loss


class Logged(xpnn.MLPRegressor):
    def __getstate__(self):
        return {name: v for name, v in super().__getstate__().items() if name != "log"}


def test_a_subclass_keeps_its_class_and_its_attributes():
    model = Logged(max_iter=2).fit(X, Y)
    model.note, model.log = np.arange(3), io.StringIO().read
    twin = pickle.loads(pickle.dumps(model))
    assert (type(twin), twin.note.tolist(), hasattr(twin, "log")) == (Logged, [0, 1, 2], False)
    assert_array_equal(twin.predict(X), model.predict(X))
