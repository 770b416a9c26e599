"""The work of a network goes with its count of layers, and not with the square."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xpnn
from tests.support import weights_of
from xpnn import BaseLayer, FCLayer, Network

X = np.ones((2, 3), np.float32)


class Traced(BaseLayer):
    def __init__(self):
        self.dense, self.gain = FCLayer(3, 3), np.full(3, 0.01)

    def forward(self, x):
        return x + self.gain * self.dense(x)


class ByHand(BaseLayer):
    def __init__(self):
        self.add_parameter("gain", np.ones(3))

    def forward(self, x):
        self.x = x
        return x * self.gain

    def backward(self, error, lr):
        self.gradients["gain"] = (error * self.x).sum(axis=0)
        return error * self.gain


def calls_made(work):
    """Unlike a time, this is the same in every run."""
    count, earlier = 0, sys.getprofile()

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(earlier)
    return count


def calls_of_each_stage(pairs, path):
    net = Network(loss="mse", seed=0, device="cpu")
    stages = [
        lambda: [net.add_layer(kind()) for _ in range(pairs) for kind in (ByHand, Traced)],
        lambda: net.step(X, X),
        lambda: net.step(X, X),
        lambda: net.predict(X),
        lambda: net.save(path),
        lambda: xpnn.load(path, "cpu", custom=[Traced, ByHand]),
    ]
    return np.array([calls_made(stage) for stage in stages])


def test_each_layer_adds_as_many_calls_as_the_last(tmp_path):
    _, few, more, many = (calls_of_each_stage(pairs, tmp_path / "net") for pairs in (4, 4, 8, 32))
    assert ((many - more) / 24 < 1.03 * (more - few) / 4).all()
    assert many[2] < many[1] / 10  # what a backward keeps on its layer causes no new trace


def test_layers_added_one_by_one_are_as_if_given_together():
    together, net = Network([FCLayer(3, 3) for _ in range(4)], seed=0), Network(seed=0)
    net.add_layer(FCLayer(3, 3))
    net.layers.append(FCLayer(3, 3))
    with pytest.raises(TypeError, match="layer 2 "):
        net.add_layer("relu")
    for _ in range(2):
        net.add_layer(FCLayer(3, 3))
    assert_array_equal(weights_of(net), weights_of(together))


def test_a_layer_added_after_a_held_one_draws_its_own_weights():
    net = Network([Traced()], seed=0)
    net.add_layer(FCLayer(3, 3))
    assert (net.layers[0].dense.weights != net.layers[1].weights).all()
