"""How the members are trained: on threads, in one network, and when one fails."""

import io
import threading
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from xpnn import DivergenceError, TabularClassifier
from xpnn.estimators.tabular import base, cores, training
from xpnn.estimators.tabular.recipes import EFFORTS, QUICK, Effort, Plan

X = np.random.default_rng(0).normal(size=(700, 3))
Y = X[:, 0] * X[:, 1] > 0
WILD = replace(QUICK, rate=1e30)


def fitted(monkeypatch, recipes, rounds=1, **settings):
    monkeypatch.setitem(EFFORTS, "own", Effort(recipes, rounds, Plan(300, 12)))
    return TabularClassifier("own", random_state=0, **settings).fit(X[:500], Y[:500])


def test_the_result_is_the_same_at_any_thread_count(monkeypatch):
    with threadpool_limits(1):
        alone = fitted(monkeypatch, (QUICK,), 2)
    monkeypatch.setattr(cores, "thread_limit", lambda: 3)
    monkeypatch.setattr(cores, "_ROWS_OF_A_PIECE", 384)
    shared = fitted(monkeypatch, (QUICK,), 2)
    np.testing.assert_array_equal(shared.predict_proba(X), alone.predict_proba(X))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("xpnn_")]


def test_members_in_one_network_learn_and_none_sees_its_held_out_rows(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(training, "teams_for", lambda device, jobs: [jobs])
    targets, fit = [], training.Network.fit
    monkeypatch.setattr(
        training.Network, "fit", lambda *a, **k: targets.append(a[2]) or fit(*a, **k)
    )
    assert fitted(monkeypatch, (QUICK,), 2).score(X[500:], Y[500:]) > 0.9
    (y,) = targets
    assert (y[:500, 1:] == 0).sum(axis=0).tolist() == [100, 100]
    assert y[:, 1:].any(axis=1).all()


@pytest.mark.parametrize("is_team", [False, True])
def test_a_member_that_diverges_is_dropped(monkeypatch, is_team):
    if is_team:
        monkeypatch.setattr(training, "teams_for", lambda device, jobs: [jobs])
    with pytest.warns(UserWarning, match="1 of the 2 members diverged"):
        model = fitted(monkeypatch, (WILD, QUICK))
    assert model.score(X[500:], Y[500:]) > 0.9


def test_it_is_an_error_if_all_diverge(monkeypatch):
    with pytest.raises(DivergenceError, match="every member"):
        fitted(monkeypatch, (WILD,))


def test_an_interruption_stops_the_other_pieces(monkeypatch):
    monkeypatch.setattr(cores, "thread_limit", lambda: 2)
    is_over = threading.Event()

    def work(piece):
        if piece == 1:
            raise KeyboardInterrupt
        waits.append(is_over.wait(20))

    waits = []
    with pytest.raises(KeyboardInterrupt):
        cores.on_cores(work, [0, 1], "cpu", is_over.set)
    assert waits == [True]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_person_sees_a_bar_and_a_log_does_not(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr(base, "_BAR_DELAY_SECONDS", 0)
    fitted(monkeypatch, (QUICK,))
    assert ("training 1 members" in stream.getvalue()) == is_terminal
