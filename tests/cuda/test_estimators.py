"""The estimators give on a GPU what they give on the CPU."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from xpnn import MLPClassifier, MLPRegressor, TabularClassifier
from xpnn.estimators.tabular import base, classifier, recipes, stopping, training

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(12, 3)) * [1, 100, 0] + 5
Y = np.arange(12) % 3


@pytest.mark.parametrize(
    "options", [{"solver": "lbfgs"}, {"early_stopping": True, "validation_fraction": 0.25}], ids=str
)
def test_fit(gpu, options):
    on_gpu, on_cpu = (
        MLPClassifier(3, max_iter=2, random_state=0, device=device, **options).fit(X, Y)
        for device in ("cuda", "cpu")
    )
    assert on_gpu.network_.device == "cuda"
    assert_allclose(on_gpu.predict_proba(gpu.asarray(X)), on_cpu.predict_proba(X), atol=1e-8)


def test_a_stream_with_an_edit_and_a_pickle(gpu):
    results = []
    for device in ("cuda", "cpu"):
        mlp = MLPRegressor(hidden_layer_sizes=3, solver="sgd", random_state=0, device=device)
        mlp.partial_fit(X[:1], Y[:1]).coefs_[1][0] = 0
        mlp = pickle.loads(pickle.dumps(mlp)).partial_fit(X, Y)
        results.append([mlp.predict(X), mlp.coefs_[0], *mlp.hidden_activations(X)])
    for found, expected in zip(*results, strict=True):
        assert_allclose(found, expected, atol=1e-8)


def test_an_ensemble_trains_in_one_network(gpu, monkeypatch):
    recipe = recipes.Recipe((16,), "relu", curves=1, waves=2)
    monkeypatch.setitem(recipes.EFFORTS, "tiny", recipes.Effort((recipe,), 2, recipes.Plan(1, 1)))
    monkeypatch.setattr(recipes, "_FEWEST_EPOCHS", 2)
    monkeypatch.setattr(classifier, "_SLACK", stopping.NO_SLACK)
    monkeypatch.setattr(base, "importances", lambda *arguments: None)
    monkeypatch.setattr(training, "teams_for", lambda device, members: [members])
    on_gpu, on_cpu = (
        TabularClassifier("tiny", random_state=0, device=device).fit(X[:, :1], X[:, 0] > 5)
        for device in ("cuda", "cpu")
    )
    expected = on_cpu.predict_proba(X[:, :1])[:, 0]
    assert np.ptp(expected) > 0.01
    assert_allclose(on_gpu.predict_proba(X[:, :1])[:, 0], expected, atol=1e-3)
