import contextlib
import copy
import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import mean_absolute_error

from tests.support import (
    TextbookDense,
    assert_same_weights,
    both_dtypes,
    both_paths,
    fit,
    mlp,
    normal,
    regression,
    weights_of,
)
from xpnn import SGD, Adam, BaseLayer, DivergenceError, FCLayer, Network

pytestmark = pytest.mark.filterwarnings("error")

X, Y = regression()


@both_paths
@both_dtypes
@pytest.mark.parametrize("batch_size", [1, 16])
@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_names_the_epoch_and_the_cure_and_keeps_the_last_good_weights(
    compiled, dtype, batch_size, activation
):
    net = mlp(activation=activation, dtype=dtype, compiled=compiled)
    kept = [weights_of(net)]
    note = [lambda net, history: kept.append(weights_of(net))]
    with pytest.raises(DivergenceError, match="learning rate") as caught:
        fit(net, X, Y, 500, batch_size, optimizer=SGD(50), callbacks=note)
    assert f"epoch {len(kept)}:" in str(caught.value)
    assert np.isfinite(kept[-1]).all()
    assert_array_equal(weights_of(net), kept[-1])


def test_an_overflow_in_the_very_last_update_is_caught():
    net = mlp(4, 2)
    with pytest.raises(DivergenceError, match="epoch 1"):
        fit(net, 1e6 * X, Y, 1, 50, optimizer=SGD(1e30))
    assert_same_weights(net, mlp(4, 2))


@pytest.mark.parametrize("culprit", [Adam(1e30), SGD(1e30)], ids=["same kind", "another kind"])
def test_training_goes_on_as_if_the_failed_call_had_not_been(culprit):
    net = mlp(dropout=0.2)
    fit(net, X, Y, optimizer=Adam(0.01))
    twin = copy.deepcopy(net)
    with pytest.raises(DivergenceError):
        fit(net, X, Y, optimizer=culprit)
    for each in (net, twin):
        fit(each, X, Y, optimizer=Adam(0.01))
    assert_same_weights(net, twin)


def test_an_overflow_in_the_optimizers_state_does_not_poison_later_fits():
    net = mlp(4, 2)
    with contextlib.suppress(DivergenceError):  # the loss is finite, but not the gradient's square
        fit(net, 1e12 * X, Y, 1, 50)
    first, second = fit(net, X, Y).loss
    assert second < first


def test_short_epochs_go_back_to_the_epoch_that_the_message_names():
    def spike(step):
        return 1e30 if step == 4 * 61 else 0.01

    net, expected = mlp(), mlp()
    with pytest.raises(DivergenceError, match="in epoch 62") as caught:
        fit(net, X, Y, 100, optimizer=SGD(spike))
    named = re.search(r"before epoch (\d+)", str(caught.value))
    fit(expected, X, Y, int(named[1]) - 1, optimizer=SGD(0.01))
    assert_same_weights(net, expected)


def test_a_metric_is_never_shown_a_diverged_network():
    with pytest.raises(DivergenceError):  # and not scikit-learn's complaint about NaN
        fit(mlp(4, 2), 1e6 * X, Y, 5, 50, optimizer=SGD(1e30), metrics=[mean_absolute_error])


class Block(BaseLayer):
    """A layer made of another, as a hand-written residual block is."""

    def __init__(self, weights):
        self.inner = FCLayer(*weights.shape)
        self.inner.weights = weights

    weights = property(lambda self: self.inner.weights)

    def forward(self, x):
        return self.inner.forward(x)

    def backward(self, output_error, lr):
        return self.inner.backward(output_error, lr)


@pytest.mark.parametrize("kind", [TextbookDense, Block])
def test_a_users_layer_is_left_finite_too(kind):
    layer = kind(normal(4, 2))
    with pytest.raises(DivergenceError, match="epoch 1"):
        fit(Network([layer], "mse", seed=0), X, Y, 1, 1, optimizer=SGD(1e30))
    assert_array_equal(layer.weights, normal(4, 2).astype(layer.weights.dtype))
