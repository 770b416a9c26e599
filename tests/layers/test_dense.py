import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import (
    assert_close,
    both_dtypes,
    both_paths,
    fit,
    in_parts,
    mlp,
    normal,
    regression,
    slopes,
)
from xpnn import SGD, ActivationLayer, FCLayer, Flatten, Network


@pytest.mark.parametrize("joined", [False, True])
def test_starts_he_initialised_with_no_bias(joined):
    layer = FCLayer(200, 300)
    if joined:
        Network([layer], seed=0)
    assert layer.weights.shape == (200, 300)
    assert layer.weights.std() == pytest.approx(0.1, rel=0.03)
    assert layer.weights.mean() == pytest.approx(0, abs=0.003)
    assert_array_equal(layer.bias, np.zeros(300))


@pytest.mark.parametrize("lr", [None, 0.1])
def test_works_alone(lr):
    layer, x, error = FCLayer(4, 3), normal(5, 4), normal(5, 3, seed=1)
    layer.bias = [1, 2, 3]
    weights = layer.weights.copy()
    assert_allclose(layer.forward(x), x @ weights + [1, 2, 3])
    assert_allclose(layer.backward(error, lr), error @ weights.T)
    assert_allclose(layer.gradients["weights"], x.T @ error)
    assert_allclose(layer.gradients["bias"], error.sum(axis=0))
    assert_allclose(layer.weights, weights - (lr or 0) * x.T @ error)
    assert_allclose(layer.bias, [1, 2, 3] - (lr or 0) * error.sum(axis=0))


def test_misuse_alone_is_named():
    layer = FCLayer(4, 3)
    with pytest.raises(ValueError, match="forward before backward"):
        layer.backward(np.ones((5, 3)), 0.1)
    with pytest.raises(ValueError, match=r"4 inputs.*got 2"):
        layer.forward(np.ones((5, 2)))
    layer.forward(np.ones((5, 4)))
    with pytest.raises(ValueError, match=r"\(5, 3\), not \(1, 3\)"):
        layer.backward(np.ones((1, 3)), 0.1)
    with pytest.raises(ValueError, match=r"weights.*\(4, 3\).*\(3, 4\)"):
        layer.weights = np.ones((3, 4))


def test_print_params(capsys):
    layer = FCLayer(1, 1)
    layer.weights, layer.bias = [[0.125]], [7.5]
    layer.print_params()
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("weights", "0.125", "bias", "7.5"))


def assign(layer, values):
    layer.weights = values


def edit(layer, values):
    layer.weights[...] = values


def augment(layer, values):
    layer.weights *= 0
    layer.weights += values


@both_dtypes
@pytest.mark.parametrize("change", [assign, edit, augment])
@pytest.mark.parametrize("when", ["before joining", "after training"])
def test_changed_weights_are_what_the_network_predicts_and_trains_with(dtype, change, when):
    layer, values, (x, y) = FCLayer(4, 2), np.asfortranarray(normal(4, 2)), regression()
    if when == "before joining":
        change(layer, values)
    net = Network([layer], "mse", dtype=dtype, seed=0)
    if when == "after training":
        fit(net, x, y, 1, 50, optimizer=SGD(0.1))
        net.predict(x)
        change(layer, values)
    output = x @ values + layer.bias
    assert_close(net.predict(x), output, dtype)
    fit(net, x, y, 1, 50, optimizer=SGD(0.1))
    assert_close(layer.weights, values - 0.1 * x.T @ (output - y) / 50, dtype)
    assert layer.weights.dtype == dtype
    assert_array_equal(values, normal(4, 2))


def test_looking_at_weights_does_not_take_them_from_the_seed():
    layer = FCLayer(4, 2)
    layer.forward(np.ones((1, 4)))
    assert_array_equal(Network([layer], seed=0).layers[0].weights, mlp(4, 2).layers[0].weights)


def test_layers_of_one_shape_start_differently():
    net = mlp(4, 4, 4)
    assert not np.any(net.layers[0].weights == net.layers[2].weights)


@both_paths
@pytest.mark.parametrize(("rows", "parts"), [(1, 1), (6, 1), (6, 3)])
def test_a_layer_used_twice_takes_one_step_on_the_summed_gradient(compiled, rows, parts):
    layer, tanh, (x, y) = FCLayer(4, 4), ActivationLayer("tanh"), regression(rows, 4, 4)
    net = Network([layer, tanh, layer, tanh], "mse", dtype="float64", seed=0, compiled=compiled)
    w, b = layer.weights.copy(), layer.bias.copy()

    def loss():
        return np.mean((np.tanh(np.tanh(x @ w + b) @ w + b) - y) ** 2)

    with in_parts(parts):
        fit(net, x, y, 1, rows, optimizer=SGD(1))
    assert_allclose(layer.weights, w - slopes(loss, w), atol=1e-8)
    assert_allclose(layer.bias, b - slopes(loss, b), atol=1e-8)


@both_dtypes
def test_a_layer_in_two_networks_is_one_layer(dtype):
    (x, y), net = regression(), mlp()
    first = net.layers[0]
    encoder = Network([first], dtype=dtype)
    before = encoder.predict(x)
    fit(net, x, y)
    assert_close(encoder.predict(x), x @ first.weights + first.bias, dtype)
    assert not np.allclose(encoder.predict(x), before)


def test_acts_on_the_last_axis():
    net, x = mlp(4, 2), normal(3, 5, 4)
    assert_close(net.predict(x), x @ net.layers[0].weights, "float32")


@pytest.mark.parametrize("shape", [(5, 2, 3, 4), (5, 1, 24)], ids=str)
def test_flatten_gives_one_row_a_sample(shape):
    x = np.arange(120).reshape(shape)
    assert_array_equal(Flatten().forward(x), x.reshape(5, 24))
    assert_array_equal(Network([Flatten()]).predict(x), x.reshape(5, 24))
