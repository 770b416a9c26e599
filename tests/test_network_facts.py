"""Things that every course says about networks."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import fit, mlp, regression

DIGITS = xpnn.datasets.load_digits()


def test_stacked_linear_layers_equal_one():
    x, y = regression(rows=200)
    layers = [xpnn.FCLayer(4, 9), xpnn.FCLayer(9, 5), xpnn.FCLayer(5, 2)]
    stack = xpnn.Network(layers, "mse", dtype="float64", seed=0)
    fit(stack, x, y, 1000, len(x), optimizer=xpnn.SGD(0.02, momentum=0.9))
    first, second, third = layers
    single = xpnn.FCLayer(4, 2)
    single.weights = first.weights @ second.weights @ third.weights
    single.bias = (first.bias @ second.weights + second.bias) @ third.weights + third.bias
    assert_allclose(stack.predict(x), single.forward(x))
    # So on curved data it ends where least squares does, and no better.
    assert_allclose(single.weights, xpnn.LinearRegression().fit(x, y).coef_.T, atol=1e-6)


def test_one_hidden_layer_approximates_at_least_at_barrons_rate():
    x, unseen = np.random.default_rng(0).uniform(-1, 1, (2, 1024, 2))

    def target(points):
        return np.sin(points @ [3, 1]) + np.cos(points @ [-1, 4])

    widths, errors = np.array([1, 4, 16, 64]), []
    for width in widths:
        net = mlp(2, width, 1, activation="sigmoid")
        fit(net, x, target(x), 600, 32, optimizer=xpnn.Adam(xpnn.CosineDecay(0.05, 600 * 32)))
        errors.append(net.evaluate(unseen, target(unseen)) ** 0.5)
    assert np.all(errors[1:] < errors[0] / np.sqrt(widths[1:]))
    assert errors[-1] < 0.02 * target(unseen).std()


def classifier(activation, seed=0):
    return mlp(64, 32, 10, activation=activation, loss="cross_entropy", seed=seed)


def highest_inputs(net):
    """For each hidden unit, over the training set. It is off everywhere if that is negative."""
    return (DIGITS.x_train @ net.layers[0].weights + net.layers[0].bias).max(axis=0)


def train(net, epochs, optimizer):
    fit(net, DIGITS.x_train, DIGITS.y_train, epochs, optimizer=optimizer)
    return net.evaluate(DIGITS.x_test, DIGITS.y_test, metric="accuracy")


@pytest.mark.parametrize("seed", range(3))
def test_relu_units_die_at_a_high_rate_and_stay_dead(seed):
    gentle, rough = classifier("relu", seed), classifier("relu", seed)
    train(gentle, 3, xpnn.Adam(0.001))
    train(rough, 3, xpnn.Adam(0.3))
    dead = highest_inputs(rough) < 0
    assert np.mean(highest_inputs(gentle) < 0) < 0.25
    assert dead.mean() > 0.75
    before = rough.layers[0].weights[:, dead].copy()
    train(rough, 10, xpnn.SGD(0.05))
    assert_array_equal(rough.layers[0].weights[:, dead], before)


@pytest.mark.parametrize("activation", ["relu", "leaky_relu", "elu", "swish"])
def test_all_but_relu_recover_from_being_off_everywhere(activation):
    net = classifier(activation)
    net.layers[0].bias = -highest_inputs(net) - 0.5
    accuracy = train(net, 30, xpnn.Adam(0.01))
    revived = np.mean(highest_inputs(net) > 0)
    if activation == "relu":
        assert revived == 0
        assert accuracy < 0.2
    else:
        assert revived > 0.25
        assert accuracy > 0.9
