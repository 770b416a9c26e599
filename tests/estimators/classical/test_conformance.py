"""What all the classical estimators owe their users."""

import pickle
import signal
import threading
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import xpnn
from xpnn.estimators.classical import common, perceptron
from xpnn_kernels.learning import run

X, Y = load_iris(return_X_y=True)
ESTIMATORS = [
    xpnn.LinearRegression(),
    xpnn.LinearRegression(solver="gd"),
    xpnn.Perceptron(),
    xpnn.HebbianLearner(rule="hebb", epochs=3, random_state=0),
    xpnn.HebbianLearner(rule="oja", epochs=3, random_state=0),
    xpnn.HebbianLearner(random_state=0),
    xpnn.SelfOrganizingMap(3, 4, random_state=0),
    xpnn.McCullochPitts(threshold=12),
]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def answer(estimator, x, y=Y):
    fitted = clone(estimator).fit(x, y)
    return fitted.predict(x) if hasattr(fitted, "predict") else fitted.transform(x)


def briefly(estimator, epochs):
    names = {"epochs", "max_iter"} & set(estimator.get_params())
    return clone(estimator).set_params(**dict.fromkeys(names, epochs))


def assert_same_learning(estimator, expected):
    for name, value in expected.items():
        if name.endswith("_"):
            assert_allclose(getattr(estimator, name), value, atol=1e-10, err_msg=name)


@each_estimator
def test_scikit_learns_checks(estimator):
    check_estimator(estimator, on_skip=None)


@each_estimator
def test_column_names_are_checked_as_scikit_learn_does(estimator, optional):
    optional("pandas")
    check_dataframe_column_names_consistency(type(estimator).__name__, briefly(estimator, 3))


@each_estimator
def test_data_as_users_hold_it(estimator, optional, torch):
    whole = np.round(X * 10)
    read_only = whole.copy()
    read_only.flags.writeable = False
    expected = answer(estimator, whole)
    for form in (
        whole.tolist(),
        whole.astype(np.uint8),
        whole.astype(">f8"),
        np.asfortranarray(whole),
        np.repeat(whole, 2, axis=1)[:, ::2],
        read_only,
        optional("pandas").DataFrame(whole).astype("Int64"),
        torch.tensor(whole, requires_grad=True),
    ):
        assert_allclose(answer(estimator, form), expected, atol=1e-7)
    assert_array_equal(whole, read_only)


@each_estimator
def test_masked_values_are_not_read_as_numbers(estimator):
    with pytest.raises(ValueError, match="NaN"):
        clone(estimator).fit(np.ma.masked_greater(X, 7), Y)


@each_estimator
def test_unknown_device(estimator):
    with pytest.raises(ValueError, match="unknown device 'tpu'"):
        answer(clone(estimator).set_params(device="tpu"), X)


@pytest.mark.parametrize("estimator", ESTIMATORS[1:-1], ids=repr)
def test_the_length_of_a_compiled_call_changes_nothing(estimator, monkeypatch):
    estimator = briefly(estimator, 50)
    expected = vars(clone(estimator).fit(X, Y))
    monkeypatch.setattr(common, "_MOST_STEPS_PER_CALL", 37)
    assert_same_learning(estimator.fit(X, Y), expected)


@pytest.mark.parametrize("estimator", ESTIMATORS[1:-1], ids=repr)
def test_rules_as_array_code_agree_with_their_compiled_forms(estimator, monkeypatch):
    estimator = briefly(estimator, 3)
    expected = vars(clone(estimator).fit(X, Y))
    monkeypatch.setattr(run, "bind", partial)
    monkeypatch.setattr(perceptron, "bind", partial)
    assert_same_learning(estimator.fit(X, Y), expected)


@pytest.mark.parametrize("estimator", [xpnn.Perceptron(), xpnn.HebbianLearner(2)], ids=repr)
def test_partial_fit_goes_on_after_a_pickle_and_checks_assigned_weights(estimator):
    options = {"classes": [0, 1, 2]} if isinstance(estimator, xpnn.Perceptron) else {}
    name = "coef_" if options else "components_"
    first = clone(estimator).partial_fit(X, Y, **options)
    second = pickle.loads(pickle.dumps(first))
    assert_array_equal(*(getattr(each.partial_fit(X, Y), name) for each in (first, second)))
    setattr(first, name, np.ones((1, 2)))
    with pytest.raises(ValueError, match=rf"{name} must have shape .*, not \(1, 2\)"):
        first.partial_fit(X, Y)


@pytest.mark.parametrize(
    "endless",
    [
        xpnn.LinearRegression(solver="gd", max_iter=10**12, tol=None),
        xpnn.Perceptron(max_iter=10**12, tol=None),
        xpnn.HebbianLearner(epochs=10**12),
        xpnn.SelfOrganizingMap(epochs=10**12),
    ],
    ids=repr,
)
def test_ctrl_c_is_heard(endless):
    briefly(endless, 1).fit(X, Y)  # so that the signal meets no compiler
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            endless.fit(X, Y)
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


@each_estimator
def test_every_setting_refuses_nonsense(estimator):
    for name in estimator.get_params():
        for value in ("nonsense", np.nan, -np.inf, object()):
            # scikit-learn's own message about a seed does not name it.
            with pytest.raises((TypeError, ValueError), match=f"{name}|seed"):
                answer(clone(estimator).set_params(**{name: value}), X)


@pytest.mark.parametrize(
    "options", [{"rows": 0}, {"learning_rate": 0}, {"learning_rate": 1.5}, {"sigma": 1e-9}], ids=str
)
def test_a_setting_out_of_range_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        xpnn.SelfOrganizingMap(**options).fit(X)
