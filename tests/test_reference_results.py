"""Results that courses print, and that the library must reproduce."""

from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.support import both_dtypes, both_paths, fit, mlp
from xpnn import SGD, ActivationLayer, FCLayer, Network

X, Y = [[1.5, 1], [2.4, 2], [3.5, 3]], [2.1, 4.2, 5.9]
XOR_X = np.array([[[0, 0]], [[0, 1]], [[1, 0]], [[1, 1]]])
XOR_Y = np.array([[[0]], [[1]], [[1]], [[0]]])


def line():
    layer = FCLayer(2, 1)
    layer.weights = np.full((2, 1), 0.1)
    return layer


def textbook(*widths, **options):
    net = Network(**options)
    for inputs, outputs in pairwise(widths):
        net.add_layer(FCLayer(inputs, outputs))
        net.add_layer(ActivationLayer(xpnn.tanh, xpnn.tanh_deriv))
    net.set_loss(xpnn.mse, xpnn.mse_deriv)
    return net


def test_one_gradient_step_by_hand():
    layer = line()
    prediction = layer.forward(X)
    assert_allclose(prediction, [[0.25], [0.44], [0.65]])
    layer.backward(xpnn.mse_deriv(Y, prediction), 0.01)
    assert_allclose(layer.gradients["weights"], [[-20.116], [-16.74666667]])
    assert_allclose(layer.weights, [[0.30116], [0.26746667]])
    assert_allclose(layer.bias, [0.0724])


@both_paths
@both_dtypes
@pytest.mark.parametrize(
    ("steps", "weights", "bias"),
    [(1, [0.30116, 0.26746667], 0.0724), (2000, [0.79817882, 1.09989632], -0.10282898)],
)
def test_gradient_steps_in_a_network(compiled, dtype, steps, weights, bias):
    layer = line()
    net = Network([layer], "mse", dtype=dtype, compiled=compiled)
    assert_allclose(net.predict(X), [[0.25], [0.44], [0.65]], rtol=1e-6)
    fit(net, X, Y, steps, 3, optimizer=SGD(0.01))
    limit = 1e-8 if dtype == "float64" else 2e-7 * steps**0.5
    assert_allclose([*layer.weights[:, 0], *layer.bias], [*weights, bias], rtol=0, atol=limit)


def test_xor_over_eight_seeds():
    losses = []
    for seed in range(8):
        net = textbook(2, 30, 1, seed=seed)
        losses.append(net.train(XOR_X, XOR_Y, epochs=2000, lr=5e-3, verbose=False).loss[-1])
        assert net.predict(XOR_X).round().tolist() == XOR_Y.tolist()
    assert 0.0014 <= np.median(losses) <= 0.0025
    assert 0.001 < min(losses) < max(losses) < 0.004


def test_train_is_the_textbooks_loop():
    net = textbook(2, 30, 1, seed=0, dtype="float64")
    w1, w2, b1, b2 = net.layers[0].weights.copy(), net.layers[2].weights.copy(), 0, 0
    expected = np.zeros(50)
    for epoch in range(50):
        for x, y in zip(XOR_X, XOR_Y, strict=True):
            hidden = np.tanh(x @ w1 + b1)
            output = np.tanh(hidden @ w2 + b2)
            expected[epoch] += np.mean((output - y) ** 2) / 4
            e2 = 2 * (output - y) * (1 - output**2)
            e1 = e2 @ w2.T * (1 - hidden**2)
            w1, b1 = w1 - 0.05 * x.T @ e1, b1 - 0.05 * e1
            w2, b2 = w2 - 0.05 * hidden.T @ e2, b2 - 0.05 * e2
    assert_allclose(net.train(XOR_X, XOR_Y, 50, 0.05, verbose=False).loss, expected, rtol=1e-12)
    assert_allclose(net.layers[0].weights, w1, rtol=0, atol=1e-13)


@pytest.fixture(scope="module")
def mnist(data_folder):
    return xpnn.datasets.load_mnist(data_folder / "mnist")


def test_small_mnist(mnist):
    net = textbook(784, 100, 50, 10, seed=0)
    x, y = mnist.x_train[:1000, None], xpnn.to_categorical(mnist.y_train[:1000], 10)
    assert 0.001 < net.train(x, y, epochs=35, lr=0.1, verbose=False).loss[-1] < 0.004
    accuracy = np.mean(net.predict(mnist.x_test).argmax(axis=1) == mnist.y_test)
    assert accuracy == pytest.approx(0.88, abs=0.02)


def test_whole_mnist(mnist):
    net = mlp(784, 256, 128, 10, activation="relu", loss="cross_entropy")
    fit(net, mnist.x_train, mnist.y_train, 10, 128, optimizer=xpnn.Adam(1e-3))
    assert np.mean(net.predict(mnist.x_test).argmax(axis=1) == mnist.y_test) >= 0.975


def test_digits_with_every_default():
    x, y, x_test, y_test = xpnn.datasets.load_digits()
    net = mlp(64, 128, 10, activation="relu", loss="cross_entropy")
    net.fit(x, y)
    assert np.mean(net.predict(x_test).argmax(axis=1) == y_test) > 0.93
