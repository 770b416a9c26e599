"""Work too large to simulate is still all kernels and cuBLAS. Its launches are not run."""

from unittest import mock

import numpy as np
import pytest

import xpnn
from tests.support import fit, normal
from xpnn.estimators.tabular import training


class Trained(Exception):
    pass


@pytest.fixture
def only_kernels(card, monkeypatch):
    def refuse(operations):
        pytest.fail(f"these would run by themselves on CuPy: {operations}")

    card.run_kernel = lambda *launch: None
    monkeypatch.setattr("xpnn.backend.cuda.plan._gives_known_answer", lambda: True)
    monkeypatch.setattr("xpnn.backend.cuda.plan.ReferenceSegment", refuse)
    yield
    assert card.launches


def long_attention():
    layers = [xpnn.Embedding(900, 8, padding=0, sparse=True), xpnn.MultiHeadAttention(8, 2, True)]
    return [*layers, xpnn.GRU(8, 8), xpnn.GlobalAvgPool()], np.arange(1200).reshape(2, -1) % 9


def images():
    augmenting = [xpnn.RandomCrop(16, 2), xpnn.RandomFlip()]
    convolving = [xpnn.Conv2D(8, 8, 3, padding=1, groups=groups) for groups in (1, 2, 8)]
    return [*augmenting, *convolving, xpnn.GlobalAvgPool()], normal(2, 8, 16, 16)


@pytest.mark.parametrize("case", [long_attention, images])
def test_a_network(only_kernels, case):
    layers, x = case()
    net = xpnn.Network(layers, "mse", device="cuda")
    fit(net, x, normal(2, 8), 1, optimizer=xpnn.Muon(0.02, clip_norm=1))
    net.predict(x)


@pytest.mark.parametrize("kind", [xpnn.TabularClassifier, xpnn.TabularRegressor])
def test_a_tabular_ensemble(only_kernels, monkeypatch, kind):
    monkeypatch.setattr(training.Keeper, "judge", mock.Mock(side_effect=Trained))
    x = {"size": normal(60), "colour": np.array(list("rgb") * 20)}
    with pytest.raises(Trained):  # as far as the first check on the held-out rows
        kind(effort="fast", device="cuda", random_state=0).fit(x, np.arange(60) % 3)
