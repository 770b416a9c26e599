"""A recurrent layer is recorded once, whatever the length."""

import pytest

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
