"""What a network keeps of its compiled calls."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.support import assert_close, fit, mlp, normal, regression
from xpnn import MultiHeadAttention, Network
from xpnn.runtime import cache, calls, compiled, runner
from xpnn.runtime.state import Stream, TrainingState


def kept_by(net):
    return net._current_runner().cache


def test_a_rows_shortcut_survives_any_number_of_other_shapes(monkeypatch):
    monkeypatch.setattr(cache, "MOST_CALLS", 8)
    net, x = mlp(), normal(60, 4)
    for _ in range(3):
        expected = net.predict(x[:1])
        for rows in range(2, 60):
            net.predict(x[:rows])
    for rows in [*range(2, 20)] * 3:
        net.predict(x[:rows])
    assert len(kept_by(net)) == 8
    monkeypatch.delattr(calls.Calls, "predict")
    assert_array_equal(net.predict(x[:1]), expected)


def test_it_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 0)
    net = mlp(4, 300, 2)
    for batch_size in range(50, 30, -1):
        fit(net, *regression(batch_size), 1, batch_size)
        sizes = [call.nbytes for call in kept_by(net).values()]
        assert sum(sizes) <= 3 * 50 / 30 * sizes[-1]
    assert len(sizes) > 1


def test_it_gives_up_its_calls_when_memory_runs_out(monkeypatch):
    net, x, plan = mlp(), normal(40, 4), compiled._plan
    expected = mlp().predict(x)

    def plan_if_alone(*arguments):
        if kept_by(net):
            raise MemoryError
        return plan(*arguments)

    monkeypatch.setattr(compiled, "_plan", plan_if_alone)
    for rows in (40, 20, 40):
        assert_array_equal(net.predict(x[:rows]), expected[:rows])


def test_rows_that_overflow_are_looked_at_once(monkeypatch):
    looks, net = [], mlp(activation="relu")
    monkeypatch.setattr(runner, "require_finite", lambda *given: looks.append(given))
    net.layers[0].weights = 2
    net.predict(np.full((100_000, 4), 3.4e38, np.float32))
    assert len(looks) == 1


@pytest.mark.parametrize("seed", [0, 7, 2**32 - 1, 2**32, 2**70 + 5])
def test_a_seed_gives_numpys_own_stream(seed):
    ours = TrainingState(seed).random(Stream.SHUFFLE, 3)
    assert ours.random() == np.random.default_rng([1, 3, seed]).random()


def test_all_shapes_share_one_working_memory():
    net, x = Network([MultiHeadAttention(8, 2, causal=True)], "mse", seed=0), normal(1, 600, 8)
    expected = Network([MultiHeadAttention(8, 2, causal=True)], seed=0, compiled=False).predict(x)
    for length in (600, 599, 598, 100, 599):
        for call in kept_by(net).values():
            call.plan.arena.fill(255)  # NaN: a step may count on nothing that another left
        assert_close(net.predict(x[:, :length]), expected[:, :length], "float32", roundings=100)
    first, *others = (call.plan.arena for call in kept_by(net).values())
    assert [np.shares_memory(first, other) for other in others] == [True] * 3
