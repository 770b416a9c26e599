"""A final softmax or sigmoid is applied once, however it is written, and a user's always runs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.support import (
    DeclaredDense,
    Holder,
    Spy,
    TextbookDense,
    assert_close,
    fit,
    normal,
    targets_for,
    weights_of,
)
from xpnn import SGD, ActivationLayer, BaseLayer, Dropout, FCLayer, Flatten, Network

LOSS_OF = {"softmax": "cross_entropy", "sigmoid": "binary_cross_entropy"}
both = pytest.mark.parametrize("name", LOSS_OF)
X = normal(50, 4)


class Own(BaseLayer):
    def __init__(self, name, temperature=1.0, shift=0.0):
        self.name, self.temperature, self.shift = name, temperature, shift

    def forward(self, x):
        self.p = getattr(xpnn, self.name)(x / self.temperature + self.shift)
        return self.p

    def backward(self, error, lr=None):
        if self.name == "sigmoid":
            return error * self.p * (1 - self.p) / self.temperature
        return self.p * (error - (error * self.p).sum(-1, keepdims=True)) / self.temperature


class PassesOn(Own):
    """As textbooks write it, for a loss whose gradient is already that of the logits."""

    def backward(self, error, lr=None):
        return error


class OnlyToPredict(PassesOn):
    def forward(self, x):
        return x if self.training else super().forward(x)


ENDINGS = {
    "a user's layer": lambda name: [Own(name)],
    "one that passes errors on": lambda name: [PassesOn(name)],
    "one that is off in training": lambda name: [OnlyToPredict(name)],
    "a held one": lambda name: [Holder([ActivationLayer(name)])],
    "then Flatten": lambda name: [ActivationLayer(name), Flatten()],
    "a user's, then Flatten": lambda name: [Own(name), Flatten()],
    "then a user's layer": lambda name: [ActivationLayer(name), Spy()],
}


def network(name, *ending, dtype="float64"):
    return Network([FCLayer(4, 3), *ending], LOSS_OF[name], seed=0, dtype=dtype)


def outcome(net, x, y, batch_size=16):
    history = fit(net, x, y, 2, batch_size, optimizer=SGD(0.1), validation=0.2)
    return [*history.loss, *history.val_loss, *net.layers[0].weights.ravel()]


@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("ending", ENDINGS)
@both
def test_it_trains_as_the_logits_would(name, ending, batch_size):
    y = targets_for(LOSS_OF[name], 50, 3)
    plain, ended = network(name), network(name, *ENDINGS[ending](name))
    assert_close(outcome(ended, X, y, batch_size), outcome(plain, X, y, batch_size), "float64", 500)
    assert_allclose(ended.predict(X), getattr(xpnn, name)(plain.predict(X)), rtol=1e-9)
    for metric in ("loss", "accuracy"):
        labels = y.round()
        expected = plain.evaluate(X, labels, metric=metric)
        assert ended.evaluate(X, labels, metric=metric) == pytest.approx(expected, rel=1e-9)


def test_a_users_function_serves_too():
    y = targets_for("binary_cross_entropy", 50, 3)
    own = ActivationLayer(lambda x: 1 / (1 + np.exp(-x)), xpnn.sigmoid_deriv)
    expected = outcome(network("sigmoid"), X, y)
    assert_close(outcome(network("sigmoid", own), X, y), expected, "float64", 500)


@both
def test_probabilities_that_round_to_zero_lose_nothing(name):
    x, y = 200 * X, targets_for(LOSS_OF[name], 50, 3).round()
    plain, ended = (network(name, *end, dtype="float32") for end in ([], [Own(name)]))
    assert (ended.predict(x) == 0).any()
    assert ended.evaluate(x, y) == pytest.approx(plain.evaluate(x, y), rel=1e-5)
    for net in (plain, ended):
        fit(net, x, y, 1, 50, optimizer=SGD(1e-3))
    assert_allclose(weights_of(ended), weights_of(plain), atol=1e-5)


@both
def test_a_temperature_and_a_shift_act_whenever_they_are_set(name, torch):
    net, y = network(name, Own(name)), targets_for(LOSS_OF[name], 50, 3)
    functions = torch.nn.functional
    loss_of = functions.cross_entropy
    if name == "sigmoid":
        loss_of = functions.binary_cross_entropy_with_logits
    for temperature, shift in ((1.0, 0.0), (5.0, 0.0), (0.5, np.array([1.0, 0, -2]))):
        net.layers[1].temperature, net.layers[1].shift = temperature, shift
        weights = torch.tensor(net.layers[0].weights, requires_grad=True)
        logits = torch.tensor(X) @ weights + torch.tensor(net.layers[0].bias)
        loss = loss_of(logits / temperature + torch.tensor(shift), torch.tensor(y))
        loss.backward()
        assert net.evaluate(X, y) == pytest.approx(loss.item(), rel=1e-9)
        assert fit(net, X, y, 1, 50, optimizer=SGD(0.1)).loss == [pytest.approx(loss.item())]
        assert_allclose(net.layers[0].weights, (weights - 0.1 * weights.grad).detach(), rtol=1e-9)


def test_noise_in_training_reaches_the_loss():
    class Gumbel(Own):
        def forward(self, x):
            return super().forward(x + self.random.gumbel(size=x.shape) if self.training else x)

    layer, y = Gumbel("softmax"), targets_for("cross_entropy", 50, 3)
    layer.random = np.random.default_rng(5)
    net = network("softmax", layer)
    noisy = X @ net.layers[0].weights + np.random.default_rng(5).gumbel(size=(50, 3))
    expected = -np.log(xpnn.softmax(noisy)[range(50), y]).mean()
    assert fit(net, X, y, 1, 50, shuffle=False).loss == [pytest.approx(expected)]


@pytest.mark.parametrize("kind", [TextbookDense, DeclaredDense])
@pytest.mark.parametrize("weight", [0, 1e-3])
@pytest.mark.parametrize("has_sigmoid", [False, True])
def test_logits_between_0_and_1_are_told_from_probabilities(kind, weight, has_sigmoid):
    last = kind(np.full((4, 1), float(weight)))
    last.bias = last.bias + 0.4
    head = Holder([ActivationLayer("tanh"), last, *[Own("sigmoid")] * has_sigmoid])
    net, y = Network([head], "binary_cross_entropy", dtype="float64"), X[:, 0] > 0
    p = xpnn.sigmoid(weight * np.tanh(X).sum(axis=1) + 0.4)
    assert net.evaluate(X, y) == pytest.approx(-np.log(np.where(y, p, 1 - p)).mean())


@both
def test_a_switch_between_logits_and_probabilities_is_followed(name):
    class Switched(Own):
        def forward(self, x):
            return super().forward(x) if self.is_on else x

    y, layer = targets_for(LOSS_OF[name], 50, 3), Switched(name)
    net, expected = network(name, layer), network(name).evaluate(X / 20 + 0.1, y)
    for layer.is_on in (False, True, False, True):
        assert net.evaluate(X / 20 + 0.1, y) == pytest.approx(expected)


def test_a_layer_can_say_what_it_gives():
    y, layer = targets_for("binary_cross_entropy", 50, 3), Own("sigmoid")
    net = network("sigmoid", layer)
    layer.gives_probabilities, p = False, xpnn.sigmoid(net.predict(X))
    assert net.evaluate(X, y) == pytest.approx(-np.mean(y * np.log(p) + (1 - y) * np.log(1 - p)))
    net.layers[1] = Spy()
    net.layers[1].gives_probabilities = True
    with pytest.raises(ValueError, match=r"Spy.*gives_probabilities"):
        net.evaluate(X, y)


@pytest.mark.parametrize(("name", "other"), [("softmax", "sigmoid"), ("sigmoid", "softmax")])
def test_the_other_one_is_refused(name, other):
    net = network(name, ActivationLayer(other))
    with pytest.raises(ValueError, match=f"ends in a {other}.*final {name}"):
        fit(net, X, targets_for(LOSS_OF[name], 50, 3))


@both
def test_a_built_in_layer_after_it_is_refused(name):
    net = network(name, ActivationLayer(name), Dropout(0.1))
    with pytest.raises(ValueError, match=f"Dropout.*second {name}"):
        fit(net, X, targets_for(LOSS_OF[name], 50, 3))
