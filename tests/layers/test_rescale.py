"""The fixed layers around an estimator's network."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support import normal
from xpnn import SGD, FCLayer, HoldOutputs, Network, Rescale, check_gradients

KNOTS = np.array([[-2.0, -1], [-0.5, 0], [1, 0.25], [1.5, 3]])
SLOPES = np.array([[0.5, 1], [2, 3], [0.1, 4]])


def bent():
    layer = Rescale(2, pieces=3)
    layer.knots, layer.slopes, layer.centre = KNOTS, SLOPES, [0.3, -5]
    return layer


@pytest.mark.parametrize("compiled", [True, False])
def test_each_column_is_interpolated(compiled):
    x, heights = (
        2 * normal(50, 2),
        np.vstack([[0, 0], np.cumsum(SLOPES * np.diff(KNOTS, axis=0), 0)]),
    )
    found = Network([bent()], dtype="float64", compiled=compiled).predict(x)
    for column, centre in enumerate([0.3, -5]):
        line = np.interp([centre, *x[:, column]], KNOTS[:, column], heights[:, column])
        assert_allclose(found[:, column], line[1:] - line[0], atol=1e-12)


def test_its_gradient():
    assert check_gradients(bent(), 2 * normal(20, 2))


def test_new_layers_change_nothing():
    x = 1e6 * normal(5, 3)
    net = Network([Rescale(3, pieces=2), HoldOutputs(3, 3)], dtype="float64")
    assert_allclose(net.predict(x), x)


def test_only_far_samples_are_held_and_they_pass_no_gradient():
    dense, hold = FCLayer(1, 1), HoldOutputs(1, 1)
    dense.weights, hold.limits, hold.bounds = [[10]], [[-1], [1]], [[-3], [3]]
    net, x = Network([dense, hold], "mse"), np.array([[0.5], [2], [-2]])
    assert_allclose(net.predict(x), [[5], [3], [-3]])
    net.fit(x[1:], [0, 0], optimizer=SGD(0.1), verbose=False)
    assert dense.weights == 10
    with pytest.raises(ValueError, match="from 1 inputs to 1 outputs"):
        Network([FCLayer(2, 1), hold]).predict(normal(3, 2))
