"""Traced code that could train or predict the wrong thing does the right one, or is refused."""

import itertools
import time
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import xpnn
from tests.support import fit, regression
from tests.tracing.models import Function
from xpnn import ActivationLayer, BaseLayer, Dropout, FCLayer, Network, TracingError, softmax

X, Y = regression(16, 3, 3)
LABELS = np.arange(16) % 2


def network(layers, loss="mse", compiled=False):
    return Network(layers, loss, seed=0, dtype="float64", compiled=compiled)


class Tanh(BaseLayer):
    def forward(self, x):
        self.output = np.tanh(x)
        return self.output

    def backward(self, error, lr=None):
        return error * (1 - self.output**2)


class Softmax(BaseLayer):
    def forward(self, x):
        self.output = softmax(x)
        return self.output

    def backward(self, error, lr=None):
        return self.output * (error - (error * self.output).sum(-1, keepdims=True))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: np.stack([softmax(x), softmax(2 * x)], 1).mean(1),
        lambda self, x: (
            softmax(self.gate(x))[:, :1] * softmax(x)
            + softmax(self.gate(x))[:, 1:] * softmax(2 * x)
        ),
        lambda self, x: np.hstack([1 - xpnn.sigmoid(x[:, :1]), xpnn.sigmoid(x[:, :1])]),
        lambda self, x: softmax(x) @ (0.7 * np.eye(3) + 0.1),
        lambda self, x: (np.exp(x.T) / np.exp(x.T).sum(0)).T,
        lambda self, x: 0.9 * self.own(x / 2) + 0.1 / 3,
    ],
)
def test_probabilities_get_no_second_softmax_however_they_are_made(function):
    layers = [FCLayer(3, 3), Function(function, gate=FCLayer(3, 2), own=Softmax())]
    net = network(layers, "cross_entropy")
    expected = -np.log(net.predict(X)[np.arange(16), LABELS]).mean()
    assert_allclose([net.evaluate(X, LABELS), net.step(X, LABELS)], expected)


def test_logits_that_are_declared_to_be_probabilities_are_refused():
    layer = Function(lambda self, x: 2 * x)
    layer.gives_probabilities = True
    with pytest.raises(ValueError, match="gives_probabilities"):
        fit(network([FCLayer(3, 3), layer], "cross_entropy"), X, LABELS)


def test_dropout_after_a_traced_models_softmax_is_refused():
    layers = [Function(lambda self, x: 2 * x), ActivationLayer("softmax"), Dropout(0.3)]
    with pytest.raises(ValueError, match="second softmax"):
        fit(network(layers, "cross_entropy"), X, LABELS)


def test_a_layer_with_its_own_backward_is_not_differentiated_through_two_calls():
    layer = Function(lambda self, x: self.own(x) + self.own(2 * x), own=Tanh())
    net = network([FCLayer(3, 3), layer])
    for differentiate in (lambda: fit(net, X, Y), lambda: xpnn.grad(net)(X)):
        with pytest.raises(TracingError, match="called twice"):
            differentiate()


def test_a_subclass_inherits_its_gradient_only_if_it_changes_no_output():
    class Keeping(FCLayer):
        def forward(self, x):
            self.last = x
            return self.gain * super().forward(x)

    same, other = Keeping(3, 3), Keeping(3, 3)
    same.gain, other.gain = 1, -1
    assert_allclose(fit(network([same]), X, Y).loss, fit(network([FCLayer(3, 3)]), X, Y).loss)
    with pytest.raises(TracingError, match="no values to keep"):
        fit(network([other]), X, Y)


@pytest.mark.parametrize(("name", "value"), [("trainable", False), ("lr_scale", 0)])
def test_a_repeated_step_sees_a_users_layer_frozen(name, value):
    layer = Function(lambda self, x: self.dense(x), dense=FCLayer(3, 3))
    net = network([layer, FCLayer(3, 3)], compiled=True)
    for _ in range(5):
        net.step(X, Y)
    setattr(layer, name, value)
    before = layer.dense.weights.copy()
    net.step(X, Y)
    assert_array_equal(layer.dense.weights, before)


def test_a_loss_can_read_the_networks_clock():
    net = network([FCLayer(3, 3)], lambda y, outputs: 0 * outputs.sum(-1) + net.epochs_done)
    assert fit(net, X, Y, epochs=4).loss == [0, 1, 2, 3]
    net = network([FCLayer(3, 3)], lambda y, outputs: 0 * outputs.sum(-1) + net.steps_done)
    assert fit(net, X, Y, epochs=2, batch_size=4).loss == [1.5, 5.5]


@dataclass(slots=True)
class Slots:
    held: object


def _counting(self, x):
    self.slots.held += 1
    return x if self.slots.held > 500 else 0 * x


def _catching(self, x):
    try:
        return x / float(x.max())
    except Exception:
        return x


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x * stats.bernoulli.rvs(0.999),
        lambda self, x: x if next(self.counter) > 500 else 0 * x,
        lambda self, x: x if time.time() > 0 else 0 * x,
        lambda self, x: FCLayer(3, 3)(x),
        lambda self, x: x.astype(np.float16),
        lambda self, x: np.arctan(x),
        _counting,
        _catching,
    ],
)
def test_code_that_one_trace_cannot_stand_for_is_refused(function):
    layer = Function(function, counter=itertools.count(), slots=Slots(0))
    with pytest.raises(TracingError, match=r"(test_slips|models)\.py"):
        fit(network([FCLayer(3, 3), layer]), X, Y)


def test_reloaded_code_is_traced_again():
    layer = Function(lambda self, x: 2 * x)
    net = network([layer])
    net.predict(X)
    layer.function.__code__ = (lambda self, x: 3 * x).__code__
    assert_allclose(net.predict(X), 3 * X)


@pytest.mark.parametrize("hold", [Slots, lambda layer: Slots(layer.forward)])
def test_a_layer_is_trained_in_slots_or_behind_its_method(hold):
    layer = Function(lambda self, x: self.slots.held(x), slots=hold(FCLayer(3, 3)))
    assert_allclose(fit(network([layer]), X, Y).loss, fit(network([FCLayer(3, 3)]), X, Y).loss)


def test_a_layer_that_nothing_holds_warns_that_it_is_not_trained():
    stray = FCLayer(3, 3)
    with pytest.warns(UserWarning, match="used but not trained"):
        fit(network([FCLayer(3, 3), Function(lambda self, x: stray(x))]), X, Y)


def test_a_dropout_made_on_the_spot_follows_the_networks_mode():
    net = network([Function(lambda self, x: Dropout(0.5)(x))])
    assert_array_equal(net.predict(X), X)
    assert (net.predict(X, training=True) == 0).any()


@pytest.mark.parametrize(
    ("y", "loss"),
    [
        (Y[:, :1], lambda y, outputs: ((y - outputs[:, 0]) ** 2).mean(-1)),
        (Y[:, 0], lambda y, outputs: ((2 * y - 1) * outputs).mean(-1)),
    ],
)
def test_targets_are_not_crossed_with_outputs_either_way(y, loss):
    with pytest.raises(TracingError, match="pairs each target"):
        fit(network([FCLayer(3, 1)], loss), X, y)


@pytest.mark.parametrize(
    ("function", "mixes"),
    [
        (lambda self, x: x - x.mean(0), True),
        (lambda self, x: softmax(x @ x.T) @ x, True),
        (lambda self, x: np.roll(x, 1, axis=0), True),
        (lambda self, x: x.cumsum(0), True),
        (lambda self, x: x + np.arange(len(x))[:, None], True),
        (lambda self, x: x[(x[:, 0] > 0).astype(int)], True),
        (lambda self, x: x[np.arange(len(x)), x.argmax(1)][:, None], False),
        (lambda self, x: np.hstack([x - x.mean(1)[:, None], np.ones((len(x), 1))]), False),
    ],
)
def test_a_long_prediction_is_cut_up_only_if_rows_do_not_mix(function, mixes):
    x, net = regression(500, 3, 3)[0], network([Function(function)])
    assert_allclose(net.predict(x), function(None, x), atol=1e-9)
    assert net._calls.runner.model.needs_all_rows((3,)) == mixes


def test_a_constant_can_be_indexed_by_targets():
    weights = np.array([1.0, 5.0])
    net = network([FCLayer(3, 1)], lambda y, out: xpnn.constant(weights)[y] * out[:, 0] ** 2)
    assert_allclose(net.evaluate(X, LABELS), (weights[LABELS] * net.predict(X)[:, 0] ** 2).mean())


def test_a_named_tuple_of_outputs_reaches_the_loss_with_its_names():
    pair = namedtuple("pair", "mean spread")
    net = network([Function(lambda self, x: pair(x, 2 * x))], lambda y, out: out.spread.sum(-1))
    assert_allclose(net.evaluate(X, Y), 2 * X.sum(-1).mean())


def test_frames_are_refused_where_their_names_would_be_lost():
    frame = pd.DataFrame(X, columns=list("abc"))
    with pytest.raises(TypeError, match="to_numpy"):
        xpnn.grad(network([FCLayer(3, 1)]))(frame)
    with pytest.raises(TypeError, match="to_numpy"):
        network([Function(lambda self, a: a)]).predict({"a": frame})


def test_a_held_network_is_supplied_when_its_holder_is_loaded(tmp_path):
    def student(self, x):
        return self.dense(x) - self.teacher(x)

    teacher, path = network([FCLayer(3, 3)]), tmp_path / "student"
    net = network([Function(student, dense=FCLayer(3, 3), teacher=teacher)])
    fit(net, X, Y)
    net.save(path)
    custom = {"Function": Function, "student": student}
    with pytest.raises(xpnn.ModelFileError, match=r"layers\.0\.teacher"):
        xpnn.load(path, custom=custom)
    twin = xpnn.load(path, custom=custom | {"layers.0.teacher": teacher})
    assert_array_equal(twin.predict(X), net.predict(X))


def test_a_hash_that_floats_would_round_is_refused():
    layer, ids = Function(lambda self, ids: ids * 40503 % 1000), np.arange(100)
    net = Network([layer], compiled=False)
    assert_array_equal(net.predict({"ids": ids})[:, 0], ids * 40503 % 1000)
    with pytest.raises(OverflowError, match="whole numbers past"):
        net.predict({"ids": 100 * ids})
