import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning

from xpnn import DivergenceError, HebbianLearner

X = load_digits().data
EXACT = PCA(8).fit(X)
pytestmark = pytest.mark.filterwarnings("error")


def cosines(model):
    found = model.components_
    return abs(np.sum(found * EXACT.components_[: len(found)], 1)) / np.linalg.norm(found, axis=1)


UPDATES = {
    "hebb": lambda w, x, y: np.outer(y, x),
    "oja": lambda w, x, y: np.outer(y, x) - np.outer(y, y) @ w,
    "sanger": lambda w, x, y: np.outer(y, x) - np.tril(np.outer(y, y)) @ w,
}


@pytest.mark.parametrize("rule", UPDATES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13)])
def test_steps_are_the_textbooks(rule, dtype, tolerance):
    random = np.random.default_rng(0)
    for features in (3, 8, 17, 64, 101):
        x, w = random.normal(size=(30, features)), random.normal(size=(3, features)) / features
        model = HebbianLearner(
            3, rule=rule, learning_rate=0.01, center=False, init=w, shuffle=False
        )
        model.partial_fit(x.astype(dtype))
        for sample in x:
            w = w + 0.01 * UPDATES[rule](w, sample, w @ sample)
        assert_allclose(model.components_, w, atol=tolerance)


def test_hebbs_rule_grows_without_bound():
    model = HebbianLearner(rule="hebb", learning_rate=1e-5, random_state=0)
    lengths = np.array([np.linalg.norm(model.partial_fit(X).components_) for _ in range(10)])
    assert np.all(lengths[1:] > 10 * lengths[:-1])
    with pytest.raises(DivergenceError, match="grows without bound"):
        model.set_params(epochs=1000).fit(X)


def test_ojas_rule_finds_the_first_component_at_unit_length():
    model = HebbianLearner(rule="oja", random_state=0).fit(X)
    assert cosines(model) > 0.99
    assert np.linalg.norm(model.components_) == pytest.approx(1, abs=0.01)


def test_several_oja_units_span_the_first_components():
    model = HebbianLearner(3, rule="oja", random_state=0).fit(X)
    assert np.linalg.svdvals(model.components_ @ EXACT.components_[:3].T).min() > 0.99


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-6, 0), (1e6, 1e9)])
def test_sangers_rule_finds_pcas_components_in_any_units(scale, shift):
    for seed in range(3):
        model = HebbianLearner(8, random_state=seed).fit(X * scale + shift)
        assert cosines(model).min() > 0.99
        assert_allclose(model.explained_variance_, EXACT.explained_variance_ * scale**2, rtol=0.01)


def test_reconstruction_is_as_good_as_pcas():
    model = HebbianLearner(8, random_state=0).fit(X)
    ours, best = (np.var(m.inverse_transform(m.transform(X)) - X) for m in (model, EXACT))
    assert ours == pytest.approx(best, rel=1e-3)


def test_a_stream_of_small_batches_finds_the_components():
    model, random = HebbianLearner(3, random_state=0), np.random.default_rng(0)
    for _ in range(500):
        model.partial_fit(random.choice(X, 200))
    assert cosines(model).min() > 0.99


def test_components_that_have_not_settled_are_reported():
    with pytest.warns(ConvergenceWarning, match="one scale"):
        HebbianLearner(3, random_state=0).fit(load_wine().data)


def test_more_components_than_features():
    with pytest.raises(ValueError, match="n_components=65 exceeds n_features=64"):
        HebbianLearner(65).fit(X)
