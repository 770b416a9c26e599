"""Users' own layers and activations inside a network."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support import (
    DeclaredDense,
    Spy,
    TextbookDense,
    assert_close,
    fit,
    mlp,
    regression,
    weights_of,
)
from xpnn import SGD, ActivationLayer, Adam, AdamW, BaseLayer, FCLayer, Network


class Overriding(FCLayer):
    def __init__(self, weights):
        super().__init__(*weights.shape)
        self.weights = weights

    def forward(self, x):
        return super().forward(x)


class Scale(BaseLayer):
    def __init__(self):
        self.add_parameter("gain", 1.0)

    def forward(self, x):
        self.input = x
        return self.gain * x

    def backward(self, output_error, lr=None):
        self.gradients["gain"] = np.sum(output_error * self.input)
        return self.gain * output_error


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [
        (TextbookDense, SGD(lambda step: 0.05 / (1 + step))),
        (DeclaredDense, SGD(0.05)),
        (DeclaredDense, AdamW(0.01, clip_norm=0.5)),
        (Overriding, Adam(0.01)),
    ],
)
def test_a_users_dense_layer_trains_as_the_built_in_one(kind, optimizer, batch_size, place):
    x, y = regression()
    nets = [mlp(4, 7, 5, 2, dtype="float64") for _ in range(2)]
    nets[0].layers[place] = kind(nets[0].layers[place].weights)
    results = []
    for net in nets:
        history = fit(net, x, y, 2, batch_size, optimizer=optimizer, validation=0.2)
        results.append([*history.loss, *history.val_loss, *net.predict(x).ravel()])
    assert_close(*results, "float64", roundings=100)


def test_a_declared_number_is_trained():
    layer, (x, _) = Scale(), regression()
    fit(Network([layer], "mse", seed=0), x, 3 * x, 20, optimizer=SGD(0.1, 0.5, clip_norm=10))
    assert layer.gain == pytest.approx(3, abs=1e-4)


def test_a_users_activation_trains_as_the_built_in_one():
    own, built_in = mlp(dtype="float64"), mlp(dtype="float64")
    own.layers[1] = ActivationLayer(np.tanh, lambda x: 1 / np.cosh(x) ** 2)
    for net in (own, built_in):
        fit(net, *regression(), optimizer=SGD(0.1))
    assert_close(weights_of(own), weights_of(built_in), "float64")


def test_a_layer_may_edit_its_input_in_place():
    class Doubling(BaseLayer):
        def forward(self, x):
            x *= 2
            return x

        def backward(self, output_error, lr):
            output_error *= 2
            return output_error

    nets = [mlp(dtype="float64"), mlp(dtype="float64")]
    nets[0].layers.insert(2, Doubling())  # after tanh, whose gradient reads its own output
    nets[1].layers.insert(2, ActivationLayer(lambda x: 2 * x, lambda x: 2))
    for net in nets:
        fit(net, *regression())
    assert_array_equal(*map(weights_of, nets))


def test_a_layer_sees_only_real_rows_and_knows_when_it_is_training():
    class Centre(BaseLayer):
        def forward(self, x):
            return x - x.mean(axis=0)

    spy, (x, _) = Spy(), regression(37)
    net = Network([spy, Centre()], dtype="float64")
    assert_allclose(net.predict(x), x - x.mean(axis=0))
    assert spy.inputs == []


@pytest.mark.parametrize(
    ("method", "replacement", "error", "message"),
    [
        ("forward", BaseLayer.forward, NotImplementedError, "Broken does not define forward"),
        ("forward", lambda self, x: x.sum(), ValueError, "layer 3.*forward"),
        ("backward", lambda self, error, lr: None, TypeError, "Broken.backward returned None"),
        ("backward", lambda self, error, lr: error[0], ValueError, r"Broken.backward.*\(16, 2\)"),
    ],
)
def test_a_broken_layer_is_named_and_changes_nothing(method, replacement, error, message):
    net = mlp()
    net.add_layer(type("Broken", (Spy,), {method: replacement})())
    before = weights_of(net)
    with pytest.raises(error, match=message):
        fit(net, *regression())
    assert_array_equal(weights_of(net), before)


def test_a_declared_parameter_needs_its_gradient():
    class Forgetful(Scale):
        def backward(self, output_error, lr=None):
            return output_error

    with pytest.raises(ValueError, match=r"Forgetful.*gradients\['gain'\]"):
        fit(Network([Forgetful()], "mse"), [1.0], [2.0])


def test_a_layer_that_remembers_its_input_cannot_be_used_twice():
    layer = Scale()
    with pytest.raises(ValueError, match="layers 0 and 1 are the same"):
        Network([layer, layer])
