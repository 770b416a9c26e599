"""Short epochs run several at a time, with the results that they give one by one."""

import itertools
import sys

import numpy as np
import pytest

import xpnn
from tests.support import assert_same_weights, both_dtypes, mlp, regression
from xpnn.runtime.runner import Runner

X, Y = np.random.default_rng(0).normal(size=(2, 24, 3))
ONE_BY_ONE = {"callbacks": [lambda net, history: None]}


def network(dtype="float32"):
    middle = xpnn.ActivationLayer("tanh"), xpnn.Dropout(0.1)
    layers = [xpnn.FCLayer(3, 9), *middle, xpnn.FCLayer(9, 3)]
    return xpnn.Network(layers, "mse", device="cpu", dtype=dtype, seed=0)


@both_dtypes
@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("batch_size", [1, 8, 32])
def test_they_end_bit_for_bit_alike(batch_size, shuffle, dtype, monkeypatch, capsys):
    train, calls = Runner.train, []
    monkeypatch.setattr(Runner, "train", lambda *given: calls.append(train(*given)))
    options = {"optimizer": xpnn.Adam(xpnn.CosineDecay(0.01, 500)), "shuffle": shuffle}
    joined, apart = network(dtype), network(dtype)
    history, lines = joined.fit(X, Y, 200, batch_size, **options), capsys.readouterr().out
    assert len(calls) <= 3
    assert history.loss == apart.fit(X, Y, 200, batch_size, **options, **ONE_BY_ONE).loss
    assert lines == capsys.readouterr().out
    assert (joined.epochs_done, joined.steps_done) == (apart.epochs_done, apart.steps_done)
    assert_same_weights(joined, apart)


def test_divergence_names_its_epoch():
    epochs = []
    for options in ({}, ONE_BY_ONE):
        net = network()
        with pytest.raises(xpnn.DivergenceError) as caught:
            net.fit(X, Y, 500, 24, optimizer=xpnn.SGD(3.0), verbose=False, **options)
        epochs.append(int(str(caught.value).split()[4].rstrip(":")))
        assert np.isfinite(net.layers[0].weights).all()
    assert epochs[0] == epochs[1] > 3


def test_ctrl_c_leaves_a_training_that_can_go_on(monkeypatch):
    train_epochs, net, whole = Runner.train_epochs, network(), network()

    def interrupted(*arguments):
        losses = train_epochs(*arguments)
        if net.epochs_done > 1:
            raise KeyboardInterrupt
        return losses

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "train_epochs", interrupted)
        with pytest.raises(KeyboardInterrupt):
            net.fit(X, Y, batch_size=1, until_epoch=300, verbose=False)
    assert 1 < net.epochs_done < 300
    options = {"batch_size": 1, "until_epoch": 300, "verbose": False}
    assert net.fit(X, Y, **options).loss == whole.fit(X, Y, **options).loss
    assert_same_weights(net, whole)


def test_ctrl_c_at_any_line_of_an_epoch_loses_no_history():
    def train(net):
        return net.fit(*regression(64), batch_size=16, until_epoch=8, verbose=False).loss

    def interrupted(net, line):
        lines = itertools.count()

        def trace(frame, event, _):
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return (
                trace
                if frame.f_code.co_name in ("_all_epochs", "_advance", "_train_joined")
                else None
            )

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            with np.errstate():  # which puts back any state that a cut-off block leaves
                train(net)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    expected, line = train(mlp()), 0
    while interrupted(net := mlp(), line):
        assert train(net) == expected, line
        line += 1
    assert line > 50
