"""A recurrent layer is recorded once, whatever the length."""

import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.support import normal
from xpnn.backend.loop import Loop


def planned(net):
    return [call.plan for call in net._current_runner().cache.values()]


@pytest.mark.parametrize("kind", [xpnn.LSTM, xpnn.GRU])
def test_a_step_has_as_many_operations_for_any_length(kind):
    net = xpnn.Network([kind(2, 3, last_only=True, bidirectional=True)], "mse", device="cpu")
    for length in (3, 300):
        net.step(normal(2, length, 2), normal(2, 6))
    short, long = (list(map(type, plan.operations)) for plan in planned(net))
    assert short == long
    assert short.count(Loop) == 4


@pytest.mark.parametrize("kind", [xpnn.LSTM, xpnn.GRU])
def test_a_prediction_stores_nothing_for_the_way_back(kind):
    net = xpnn.Network([kind(2, 3, last_only=True)], device="cpu")
    net.predict(normal(2, 50, 2))
    (loop,) = (op for op in planned(net)[0].operations if isinstance(op, Loop))
    assert not any(tensor.step_stride for op in loop.body for tensor in op.writes)


def test_gradients_that_share_a_layer_do_not_spoil_each_other():
    """A recorded way back overwrites the gates."""
    layer, x = xpnn.GRU(2, 3), normal(2, 4, 2)
    pull = normal(*layer(x).shape, seed=1)
    once = layer.backward(pull)
    assert_allclose(layer.backward(pull), once)
    slope = xpnn.grad(lambda x: layer(x) * pull)
    twice = xpnn.grad(lambda x: layer(x) * pull + layer(x) * pull)
    summed = xpnn.grad(lambda x: x * xpnn.stop_gradient(slope(x) + slope(x)))
    assert_allclose([twice(x), summed(x)], [2 * once] * 2, atol=1e-6)
