"""Repeated calls of `evaluate` on a few rows give what the first one would."""

import pickle

import numpy as np
import pytest

import xpnn
from tests.support import both_dtypes
from xpnn.losses import LOSSES
from xpnn.runtime import inference


def case(loss, rows=21, dtype="float32"):
    random = np.random.default_rng(0)
    layers = [xpnn.FCLayer(5, 9), xpnn.ActivationLayer("relu"), xpnn.FCLayer(9, 3)]
    net = xpnn.Network(layers, loss, device="cpu", dtype=dtype, seed=0)
    x, y = random.normal(size=(rows, 5)), random.random((rows, 3))
    y = y.argmax(axis=1).astype(float) if loss == "cross_entropy" else y
    for _ in range(4):
        net.evaluate(x[::-1], y)
    return net, x, y


def afresh(net, *arguments, **options):
    return pickle.loads(pickle.dumps(net)).evaluate(*arguments, **options)


@both_dtypes
@pytest.mark.parametrize("rows", [1, 21, 300])
@pytest.mark.parametrize("loss", LOSSES)
def test_it_is_the_general_paths_loss(loss, rows, dtype, monkeypatch):
    net, x, y = case(loss, rows, dtype)
    expected = afresh(net, x, y)
    monkeypatch.delattr(inference, "score")
    assert net.evaluate(x, y) == expected


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e300])
@pytest.mark.parametrize("loss", LOSSES)
def test_bad_values_are_still_refused(loss, value):
    net, x, y = case(loss)
    for name, array in (("x", x), ("y", y)):
        before, array[7] = array[7].copy(), value
        with pytest.raises(ValueError, match=f"{name} must be finite.*row 7"):
            net.evaluate(x, y)
        array[7] = before
    assert net.evaluate(x, y) == afresh(net, x, y)


def test_a_class_out_of_range_is_still_refused():
    net, x, y = case("cross_entropy")
    with pytest.raises(ValueError, match="class numbers from 0 to 2"):
        net.evaluate(x, y + 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda net, x, y: net.fit(x, y, 1, verbose=False),
        lambda net, x, y: net.set_loss("mae"),
        lambda net, x, y: net.layers.pop(1),
        lambda net, x, y: setattr(net.layers[0], "bias", 1.0),
    ],
)
def test_it_follows_the_network(change):
    net, x, y = case("mse")
    before = net.evaluate(x, y)
    change(net, x, y)
    assert before != net.evaluate(x, y) == afresh(net, x, y)


def test_sample_weights_count():
    (net, x, y), weights = case("mse"), np.arange(21)
    assert net.evaluate(x, y, sample_weight=weights) == afresh(net, x, y, sample_weight=weights)
