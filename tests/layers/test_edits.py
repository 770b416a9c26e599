"""An edit to a layer takes effect or is refused, and a look at one changes nothing."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.support import (
    DeclaredDense,
    Holder,
    TextbookDense,
    assert_close,
    assert_same_weights,
    fit,
    mlp,
    normal,
    regression,
    weights_of,
)
from xpnn import SGD, ActivationLayer, AdamW, BatchNorm, Dropout, FCLayer, Network, Residual
from xpnn.io.vocabulary import LAYERS
from xpnn.layers.tree import parameters_of

X, Y = regression()


def values_of(layer):
    own = [layer.weights, layer.bias] if type(layer) is TextbookDense else []
    return np.concatenate([a.ravel() for a in own + [p.value for p in parameters_of([layer])]])


FREEZABLE = {
    "dense": lambda: FCLayer(4, 4),
    "batch norm": lambda: BatchNorm(4),
    "a block": lambda: Residual([FCLayer(4, 4), BatchNorm(4), DeclaredDense(np.eye(4))]),
    "declared": lambda: DeclaredDense(np.eye(4)),
    "undeclared": lambda: TextbookDense(np.eye(4)),
    "a holder": lambda: Holder([FCLayer(4, 4), BatchNorm(4)]),
}


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("kind", FREEZABLE)
def test_freezing_and_thawing(kind, is_held):
    layer = FREEZABLE[kind]()
    middle = Holder([TextbookDense(np.eye(4)), layer]) if is_held else layer
    net = Network([FCLayer(4, 4), middle, FCLayer(4, 2)], "mse", seed=0)
    for layer.trainable in (True, False, True):
        before, first = values_of(layer), net.layers[0].weights.copy()
        fit(net, X, Y, optimizer=AdamW(0.01, 0.1, l2=0.1))
        assert np.array_equal(values_of(layer), before) != layer.trainable
        assert not np.array_equal(net.layers[0].weights, first)


def test_the_rest_trains_as_in_pytorch(torch):
    net = mlp(4, 7, 2, dtype="float64")
    net.layers[2].trainable = False
    first, bias = (
        torch.tensor(a, requires_grad=True) for a in (net.layers[0].weights, np.zeros(7))
    )
    optimizer = torch.optim.AdamW([first, bias], 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        output = torch.tanh(torch.tensor(X) @ first + bias) @ torch.tensor(net.layers[2].weights)
        ((output - torch.tensor(Y)) ** 2).mean().backward()
        torch.nn.utils.clip_grad_norm_([first, bias], 0.1)
        optimizer.step()
    fit(net, X, Y, 5, 50, optimizer=AdamW(0.01, clip_norm=0.1))
    assert_close(net.layers[0].weights, first.detach().numpy(), "float64", 1000)


def test_freezing_in_a_callback_by_hand_and_of_one_parameter():
    net, seen = mlp(), []

    def freeze(net, history):
        net.layers[0].trainable = False
        seen.append(net.layers[0].weights.copy())

    fit(net, X, Y, 3, callbacks=[freeze])
    net.layers[0].backward(net.layers[0].forward(X), lr=0.1)
    assert_array_equal([*seen, net.layers[0].weights], [seen[0]] * 4)
    net.layers[2].named_parameters()["bias"].trainable = False
    before = net.layers[2].bias.copy()
    fit(net, X, Y)
    assert_array_equal(net.layers[2].bias, before)


def test_a_frozen_layer_is_stored_so(tmp_path, capsys):
    net = mlp()
    fit(net, X, Y)
    net.layers[0].trainable = False
    fit(net, X, Y)
    net.save(tmp_path / "net")
    twins = xpnn.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))
    fit(net, X, Y)
    for twin in twins:
        fit(twin, X, Y)
        assert_same_weights(twin, net)
    twins[0].summary()
    assert capsys.readouterr().out.count("frozen") == 1


def relu(z):
    return np.clip(z, 0, 0.5)


def relu_deriv(z):
    return 1.0 * ((z > 0) & (z < 0.5))


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({"activation": "tanh"}, ["tanh"]),
        ({"activation": xpnn.gelu}, ["gelu"]),
        ({"activation": xpnn.tanh, "activation_deriv": xpnn.tanh_deriv}, ["tanh"]),
        ({"activation": relu, "activation_deriv": relu_deriv}, [relu, relu_deriv]),
        ({"activation_deriv": relu_deriv, "activation": relu}, [relu, relu_deriv]),
        ({"activation_deriv": relu_deriv}, [xpnn.relu, relu_deriv]),
    ],
)
def test_a_replaced_activation_predicts_and_trains(edits, expected):
    net, twin = mlp(activation="relu"), mlp(activation="relu")
    for each in (net, twin):
        fit(each, X, Y)
        for _ in range(5):
            each.predict(X)
    for name, value in edits.items():
        setattr(net.layers[1], name, value)
    twin.layers[1] = ActivationLayer(*expected)
    assert_array_equal(net.predict(X), twin.predict(X))
    assert fit(net, X, Y).loss == fit(twin, X, Y).loss


def test_a_new_activation_never_trains_with_the_old_derivative():
    net = mlp(activation="relu")
    net.layers[1].activation = relu
    expected = relu(X @ net.layers[0].weights) @ net.layers[2].weights
    assert_allclose(copy.deepcopy(net).predict(X), expected, atol=1e-6)
    twin = mlp(activation="relu")
    twin.layers[1] = ActivationLayer(relu, relu_deriv)
    assert_allclose(fit(net, X, Y).loss, fit(twin, X, Y).loss, rtol=1e-5)


def test_only_settings_can_be_set():
    arguments = {"Residual": [Dropout()], "ActivationLayer": ["relu"], "Conv2D": [2, 2, 2]}
    owners = [mlp(), SGD(), AdamW()]
    for name in ("FCLayer", "LSTM", "Embedding", "MultiHeadAttention", "PositionEmbedding"):
        arguments[name] = [2, 2]
    for name in ("BatchNorm", "LayerNorm", "MaxPool2D", "AvgPool2D"):
        arguments[name] = [2]
    owners += [LAYERS[name](*given) for name, given in arguments.items()]
    for owner in [*owners, Dropout(), xpnn.Flatten(), xpnn.GlobalAvgPool()]:
        for name in ("weight", "requires_grad", "learning_rate"):
            with pytest.raises(AttributeError, match=f"has no setting '{name}'"):
                setattr(owner, name, 0)


@pytest.mark.parametrize(
    ("layer", "name", "value", "error"),
    [
        (FCLayer(2, 3), "out_size", 4, AttributeError),
        (xpnn.Conv2D(1, 1, 3), "kernel_size", 5, AttributeError),
        (xpnn.LSTM(2, 3), "hidden_size", 4, AttributeError),
        (BatchNorm(2), "size", 4, AttributeError),
        (FCLayer(2, 3), "forward", abs, AttributeError),
        (BatchNorm(2), "momentum", 2, ValueError),
        (xpnn.MultiHeadAttention(4, 2), "heads", 3, ValueError),
        (FCLayer(2, 3), "trainable", "no", TypeError),
        (FCLayer(2, 3), "bias", None, TypeError),
    ],
)
def test_an_edit_that_could_not_take_effect_is_refused(layer, name, value, error):
    before = repr(layer)
    with pytest.raises(error, match=name):
        setattr(layer, name, value)
    assert repr(layer) == before


def test_other_settings_take_effect():
    images = normal(2, 1, 8, 8)
    net = Network([xpnn.Conv2D(1, 1, 3), xpnn.MaxPool2D(2)], seed=0)
    for _ in range(5):
        net.predict(images)
    net.layers[0].padding, net.layers[1].size = 1, 4
    twin = Network([xpnn.Conv2D(1, 1, 3, padding=1), xpnn.MaxPool2D(4)], seed=0)
    assert_array_equal(net.predict(images), twin.predict(images), strict=True)


class OwnDropout(xpnn.BaseLayer):
    def __init__(self):
        self.training = True

    def forward(self, x):
        return x * 0.5 if self.training else x

    def backward(self, output_error, lr):
        return output_error * 0.5


@pytest.mark.parametrize("route", ["as it is", "a file", "a pickle"])
def test_calling_its_layers_by_hand_is_predicting(route, tmp_path):
    inside = [BatchNorm(4), Dropout(0.3)]
    layers = [Residual(inside), Holder(copy.deepcopy(inside)), OwnDropout(), FCLayer(4, 2)]
    net = Network([FCLayer(4, 4), *copy.deepcopy(inside), *layers], "mse", seed=0)
    fit(net, X, Y)
    if route == "a file":
        net.save(tmp_path / "net")
        net = xpnn.load(tmp_path / "net", custom=[Holder, OwnDropout])
    elif route == "a pickle":
        net = pickle.loads(pickle.dumps(net))
    twin, values = copy.deepcopy(net), X
    for layer in net.layers:
        values = layer.forward(values)
    assert_allclose(values, twin.predict(X), atol=1e-5)
    assert fit(net, X, Y).loss == fit(twin, X, Y).loss
    net.layers[2].training = True
    assert (net.layers[2].forward(X) == 0).any()


@pytest.mark.parametrize("revive", [lambda net: net, copy.deepcopy])
def test_a_float32_network_cannot_round_a_float64_ones_weights(revive):
    net = revive(mlp(dtype="float64"))
    before, other = weights_of(net), Network()
    for share in (lambda: Network(net.layers[:1]), lambda: other.add_layer(Holder(net.layers))):
        with pytest.raises(ValueError, match=r"FCLayer\(4, 7\) belongs to a float64 network"):
            share()
    assert other.layers == []
    assert_array_equal(weights_of(net), before, strict=True)
    assert Network(copy.deepcopy(net.layers)).predict(X).dtype == np.float32


def test_a_float64_network_leaves_a_float32_one_as_it_was():
    net, twin = mlp(), mlp()
    for each in (net, twin):
        fit(each, X, Y)
    wider = Network(net.layers[:2], dtype="float64")
    wider.predict(X)
    copied = copy.deepcopy(net)
    assert fit(net, X, Y).loss == fit(twin, X, Y).loss == fit(copied, X, Y).loss


@pytest.mark.parametrize("has_looked", [False, True])
def test_scaled_first_weights_are_the_seeds(has_looked):
    def block():
        return Residual([FCLayer(4, 4), xpnn.LSTM(4, 4)])

    plain, scaled = Network([block()], seed=3), block()
    if has_looked:
        scaled.print_params()
    Network([scaled.scale_weights(-0.25)], seed=3)
    for name, parameter in plain.layers[0].named_parameters().items():
        factor = -0.25 if name.endswith("weights") else 1
        assert_array_equal(scaled.named_parameters()[name].value, factor * parameter.value)


def test_multiplying_unseeded_weights_is_pointed_out():
    layer = FCLayer(4, 4)
    layer.weights *= 0.1
    before = layer.weights.astype(np.float32)
    with pytest.warns(UserWarning, match="scale_weights") as caught:
        Network([layer], seed=0)
    assert caught[0].filename == __file__
    assert_array_equal(layer.weights, before)
