import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import linear_model
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning

from xpnn import McCullochPitts, Perceptron

PAIRS = [[0, 0], [0, 1], [1, 0], [1, 1]]
AND, OR, XOR = [0, 0, 0, 1], [0, 1, 1, 1], [0, 1, 1, 0]
X, Y = load_digits(return_X_y=True)


def test_a_threshold_unit_gives_and_or_and_not():
    assert McCullochPitts(threshold=2).predict(PAIRS).tolist() == AND
    assert McCullochPitts(threshold=1).predict(PAIRS).tolist() == OR
    assert McCullochPitts([-1], threshold=0).predict([[False], [True]]).tolist() == [1, 0]


def test_an_inhibitory_input_has_a_veto():
    assert McCullochPitts([9, 1], inhibitory=[1]).predict(PAIRS).tolist() == [0, 0, 1, 0]


def test_a_sum_that_only_rounding_keeps_from_the_threshold_fires():
    assert McCullochPitts([0.7, 0.1], threshold=0.8).predict(PAIRS).tolist() == AND


@pytest.mark.parametrize(
    "wiring", [{"weights": [1]}, {"inhibitory": [2]}, {"inhibitory": [False, True]}]
)
def test_wiring_that_does_not_suit_the_inputs(wiring):
    with pytest.raises(ValueError, match=f"{next(iter(wiring))} must"):
        McCullochPitts(**wiring).predict(PAIRS)


@pytest.mark.parametrize("gate", [AND, OR])
def test_a_perceptron_learns_and_and_or(gate):
    for seed in range(20):
        model = Perceptron(random_state=seed).fit(PAIRS, gate)
        assert model.converged_
        assert model.predict(PAIRS).tolist() == gate


def test_a_perceptron_cannot_learn_xor():
    model = Perceptron(tol=None).fit(PAIRS, XOR)
    assert model.n_iter_ == 1000
    assert min(model.mistakes_) > 0
    assert not model.converged_
    assert model.score(PAIRS, XOR) <= 0.75


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("labels", [Y, np.array(["even", "odd"])[Y % 2]], ids=["ten", "two"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_takes_scikit_learns_steps(dtype, labels, fit_intercept):
    options = {"eta0": 0.5, "max_iter": 8, "tol": None, "shuffle": False}
    x = X.astype(dtype)
    ours = Perceptron(fit_intercept=fit_intercept, **options).fit(x, labels)
    theirs = linear_model.Perceptron(fit_intercept=fit_intercept, **options).fit(x, labels)
    assert_array_equal(ours.coef_, theirs.coef_)
    assert_array_equal(ours.intercept_, theirs.intercept_)
    assert_array_equal(ours.predict(x), theirs.predict(x))


def test_defaults_classify_unseen_digits_from_sorted_rows():
    train = np.argsort(Y[::2]) * 2
    assert Perceptron().fit(X[train], Y[train]).score(X[1::2], Y[1::2]) > 0.9


def test_partial_fits_add_up_to_an_epoch():
    pieces = Perceptron(shuffle=False)
    for rows in np.array_split(np.arange(len(X)), 300):
        pieces.partial_fit(X[rows], Y[rows], classes=range(10))
    assert_allclose(pieces.coef_, Perceptron(shuffle=False, max_iter=1, tol=None).fit(X, Y).coef_)
    with pytest.raises(ValueError, match=r"not among the classes: \[11\]"):
        pieces.partial_fit(X[:1], [11])


def test_stopping_short_warns():
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        Perceptron(max_iter=2).fit(X, Y)
