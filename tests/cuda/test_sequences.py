"""Loops, masks and states on the GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.cuda.networks import host_weights
from tests.sequences.models import CLASSES, WIDTH, Chain, conv, network
from tests.support import fit

X = np.array([[0, 3, 1], [2, 5, 0], [4, 6, 1]])


@pytest.mark.parametrize(
    ("layers", "y"),
    [
        (
            lambda: [xpnn.GRU(WIDTH, WIDTH // 2, bidirectional=True), xpnn.BatchNorm(WIDTH)],
            np.where(X == 1, -100, X % CLASSES),
        ),
        (lambda: [conv(2, 2), xpnn.GlobalAvgPool()], np.arange(3)),
    ],
)
def test_training_on_padded_sequences_is_the_cpus(gpu, layers, y):
    nets = network(layers(), device="cuda"), network(layers(), compiled=False)
    options = {"optimizer": xpnn.SGD(0.3), "validation": (X, y), "metrics": ["accuracy"]}
    curves = ([*fit(net, X, y, 2, 3, **options).curves.values()] for net in nets)
    assert_allclose(*curves, rtol=1e-4)
    assert_allclose(*map(host_weights, nets), atol=1e-4)


def test_a_state_goes_on(gpu):
    layers = [xpnn.PositionEmbedding(3, WIDTH), xpnn.LSTM(WIDTH, WIDTH)]
    net, state = network(layers, None, device="cuda"), xpnn.State()
    outputs = np.concatenate([net.predict(column, state=state) for column in X.T], axis=1)
    assert_allclose(outputs, network(layers, None, compiled=False).predict(X), atol=1e-5)


def test_a_padded_context_and_a_convolution_with_a_state_train_as_on_the_cpu(gpu):
    class Across(Chain):
        def forward(self, x):
            return self.layers[0](x[:, 1:], x)

    for layer, state, y in (
        (lambda: Across(xpnn.MultiHeadAttention(WIDTH, 2)), lambda: None, X[:, 1:] % CLASSES),
        (lambda: conv(2, 1, "causal"), xpnn.State, X % CLASSES),
    ):
        nets = network([layer()], device="cuda"), network([layer()], compiled=False)
        for net, own in zip(nets, (state(), state()), strict=True):
            for _ in range(2):
                net.step(X, y, xpnn.SGD(0.3), state=own)
        assert_allclose(*map(host_weights, nets), atol=1e-4)
