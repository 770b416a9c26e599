"""Layers that a user's layer holds train as they would in the network's own list."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xpnn
from tests.support import (
    DeclaredDense,
    Holder,
    TextbookDense,
    assert_close,
    both_paths,
    fit,
    normal,
    regression,
)
from xpnn import SGD, ActivationLayer, AdamW, BaseLayer, BatchNorm, FCLayer, Network, Residual
from xpnn.layers.tree import parameters_of

X, Y = regression()


def dense(seed, inputs=4, outputs=4):
    layer = FCLayer(inputs, outputs)
    layer.weights = normal(inputs, outputs, seed=seed) / 2
    return layer


def trained(layers, optimizer=None, **options):
    """The losses and the predictions."""
    net = Network([*layers, dense(9, 4, 2)], "mse", seed=0, dtype="float64", **options)
    history = fit(net, X, Y, optimizer=optimizer or AdamW(0.01, 0.1, clip_norm=1, l2=0.01))
    return [*history.loss, *net.predict(X).ravel()]


class Declaring(Holder):
    def __init__(self, layers):
        super().__init__(layers)
        self.add_parameter("unused", np.zeros(1))

    def backward(self, output_error, lr=None):
        self.gradients["unused"] = np.zeros(1)
        return super().backward(output_error, lr)


def body():
    own = DeclaredDense(normal(4, 4, seed=3) / 2)
    block = Residual([dense(1), Holder([dense(2)]), own])
    return [dense(0), ActivationLayer("tanh"), BatchNorm(4), block, DeclaredDense(np.eye(4))]


@both_paths
@pytest.mark.parametrize(
    "hold", [Holder, Declaring, lambda layers: Holder([Declaring(layers[:2]), *layers[2:]])]
)
def test_the_optimizer_trains_them(hold, compiled):
    expected = trained(body(), compiled=compiled)
    assert_close(trained([hold(body())], compiled=compiled), expected, "float64", 1e6)


@dataclass
class Parts:
    layer: BaseLayer


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda layer: [{"a": (layer,)}], lambda held: held[0]["a"][0]),
        (lambda layer: SimpleNamespace(layer=layer), lambda held: held.layer),
        (Parts, lambda held: held.layer),
    ],
)
def test_they_are_found_inside_containers(wrap, unwrap):
    class Deep(Declaring):
        inner = property(lambda self: [unwrap(self.kept)], lambda self, layers: None)

    holder = Deep(None)
    holder.kept = wrap(dense(0))
    assert_close(trained([holder]), trained([dense(0)]), "float64", 1000)


def test_one_that_nothing_trains_is_named():
    layer = dense(0)

    class Closure(Declaring):
        inner = property(lambda self: [layer], lambda self, layers: None)

    with pytest.warns(UserWarning, match=r"Closure.backward calls FCLayer\(4, 4\), which nothing"):
        trained([Closure(None)])


def test_each_kind_of_held_layer_takes_exactly_one_step():
    class Both(DeclaredDense):
        def backward(self, output_error, lr=None):
            input_error = super().backward(output_error)
            self.weights = self.weights - lr * self.gradients["weights"]
            return input_error

    def layers():
        return [TextbookDense(np.eye(4)), Both(np.eye(4)), dense(0)]

    expected = trained([dense_like(np.eye(4)), dense_like(np.eye(4)), dense(0)], SGD(0.05))
    for arranged in (layers(), [Holder(layers())], [Declaring(layers())]):
        assert_close(trained(arranged, SGD(0.05)), expected, "float64", 1000)


def dense_like(weights):
    layer = FCLayer(*weights.shape)
    layer.weights = weights
    return layer


def test_one_layer_can_serve_two_holders_and_the_network():
    first, second = dense(0), dense(0)
    expected = trained([first, first, first])
    assert_close(trained([Holder([second]), second, Holder([second])]), expected, "float64", 1000)


def test_a_layer_called_twice_is_refused_unless_its_input_is_given_again():
    class Twice(BaseLayer):
        def __init__(self):
            self.dense = dense(0)

        def forward(self, x):
            self.x = x
            return self.dense.forward(self.dense.forward(x))

        def backward(self, error, lr):
            error = self.dense.backward(error, lr)
            self.dense.forward(self.x)
            return self.dense.backward(error, lr)

    layer = dense(0)
    assert_close(trained([Twice()]), trained([layer, layer]), "float64", 1000)
    with pytest.raises(ValueError, match=r"Holder calls FCLayer\(4, 4\) on several inputs"):
        trained([Holder([layer, layer])])


def test_a_layer_left_out_of_a_step_neither_moves_nor_decays(torch):
    class Alternating(Holder):
        turn = 0

        def forward(self, x):
            self.turn += self.training
            return self.inner[self.turn % 2].forward(x)

        def backward(self, error, lr):
            return self.inner[self.turn % 2].backward(error, lr)

    layers = [dense(seed, 4, 2) for seed in range(3)]
    weights = [torch.tensor(layer.weights, requires_grad=True) for layer in layers]
    biases = [torch.zeros(2, dtype=torch.float64, requires_grad=True) for _ in layers]
    optimizer = torch.optim.SGD(
        [{"params": weights, "weight_decay": 0.1}, {"params": biases}], 0.05, momentum=0.9
    )
    for step in range(1, 7):
        optimizer.zero_grad()
        output = torch.tensor(X) @ weights[step % 2] + biases[step % 2]
        ((output - torch.tensor(Y)) ** 2).mean().backward()
        optimizer.step()
    net = Network([Alternating(layers)], "mse", dtype="float64")
    fit(net, X, Y, 6, 50, optimizer=SGD(0.05, 0.9, l2=0.1))
    for layer, expected in zip(layers, weights, strict=True):
        assert_close(layer.weights, expected.detach().numpy(), "float64")


def test_a_held_layer_that_is_replaced_or_assigned_goes_on_training():
    net = Network([Holder([dense(0, 4, 2)])], "mse", seed=0, dtype="float64")
    flat = Network([dense(0, 4, 2)], "mse", seed=0, dtype="float64")
    for layers, each in ((net.layers[0].inner, net), (flat.layers, flat)):
        fit(each, X, Y)
        layers[0].weights = np.ones((4, 2))
        fit(each, X, Y)
        layers[0] = dense(1, 4, 2)
        fit(each, X, Y)
    assert_close(net.predict(X), flat.predict(X), "float64", 1000)


def test_a_parameter_assigned_inside_a_step_is_the_one_that_trains():
    class Clipped(DeclaredDense):
        def forward(self, x):
            self.weights = np.clip(self.weights, -10, 10)
            return super().forward(x)

    assert_array_equal(trained([Clipped(np.eye(4))]), trained([DeclaredDense(np.eye(4))]))


def test_their_gradients_are_checked_too():
    class Halving(Holder):
        def backward(self, error, lr=None):
            result = super().backward(error, lr)
            self.inner[0].gradients["bias"] /= 2
            return result

    assert xpnn.check_gradients(Holder([dense(0), BatchNorm(4)]), X[:5])
    with pytest.raises(AssertionError, match=r"bias in its layer 1, FCLayer"):
        xpnn.check_gradients(Halving([dense(0)]), X[:5])


def test_they_resume_from_a_file_to_the_same_bits(tmp_path):
    net = Network([Declaring([dense(0), xpnn.Dropout(0.2)]), dense(1, 4, 2)], "mse", seed=0)
    fit(net, X, Y)
    net.save(tmp_path / "net")
    twin = xpnn.load(tmp_path / "net", custom=[Declaring])
    assert fit(twin, X, Y).loss == fit(net, X, Y).loss
    assert len(parameters_of(twin.layers)) == 5
