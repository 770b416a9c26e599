"""`device="auto"` chooses by the work."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpnn
from tests.cuda.networks import host_weights
from tests.support import DeclaredDense, fit, mlp, normal, regression
from xpnn.backend.cuda import worth
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem
from xpnn.bench.workloads import WORKLOADS
from xpnn.data.feeds import ArrayFeed
from xpnn.data.samples import checked_samples
from xpnn.runtime import auto

X, Y = regression(rows=6)


@pytest.fixture
def slow_cpu(gpu, monkeypatch):
    """A tiny network's fit, or four rows of predictions, is then large work. One row is not."""
    monkeypatch.setattr(auto, "seconds_saved", lambda work: (work.copied_bytes - 32) / 10)


@pytest.mark.parametrize("threads", [2, 16])
@pytest.mark.parametrize(
    ("name", "trains_on_gpu"),
    [("online", False), ("tabular", False), ("wide", True), ("resnet", True)],
)
def test_the_choice_for_the_benchmarks_networks(monkeypatch, name, trains_on_gpu, threads):
    monkeypatch.setattr(worth, "thread_limit", lambda: threads)
    workload = WORKLOADS[name]
    trainer = XpnnTrainer(make_problem(workload), "cpu")
    model = trainer.network._current_runner().model

    def wants_gpu(x, *training):
        feed = ArrayFeed(checked_samples(x, None, None, model.dtype))
        return auto.AutoDevice().wants_gpu(model, auto.Demand(x, feed, *training))

    ten_passes_of_60000_rows = 600_000 // workload.rows
    assert wants_gpu(trainer.x, workload.batch_size, ten_passes_of_60000_rows) == trains_on_gpu
    assert not wants_gpu(trainer.x[:1])


def test_small_work_opens_no_card(card, tmp_path):
    net = mlp(precision="tf32")
    fit(net, X, Y)
    net.save(tmp_path / "net")
    for one in (net, xpnn.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))):
        one.predict(X[:1]), one.step(X, Y), one.evaluate(X, Y), one.evaluate(X, Y, metric="r2")
        assert one.device == "cpu"
    xpnn.MLPRegressor(hidden_layer_sizes=2, solver="lbfgs", tol=1).fit(X, Y).predict(X)
    assert not card.contexts


def test_it_moves_for_large_work_and_comes_back_for_one_row(slow_cpu):
    def peek(net, history):
        net.predict(X[:1])  # which must not move it

    calls = [
        lambda net: fit(net, X, Y, 2, 4, callbacks=[peek]).loss,
        lambda net: net.predict(X[:1]),
        lambda net: net.evaluate(X, Y),
        lambda net: net.evaluate(X[:1], Y[:1], metric=lambda y, p: abs(y - p).max()),
        lambda net: net.predict(X),
        lambda net: fit(net, X[:1], Y[:1], 1).loss,
    ]
    net, twin = mlp(), mlp(device="cpu")
    for call, device in zip(calls, ["cuda", "cpu"] * 3, strict=True):
        assert_allclose(call(net), call(twin), atol=1e-5)
        assert net.device == device


def test_small_savings_add_up(slow_cpu):
    net, devices = mlp(), []
    for _ in range(2):
        net.predict(X[:3])  # which saves 1.6 seconds
        devices.append(net.device)
    assert devices == ["cpu", "cuda"]


def test_a_loop_of_steps_is_not_moved_by_each_small_prediction(gpu, monkeypatch):
    monkeypatch.setattr(auto, "seconds_saved", lambda work: (work.copied_bytes - 32) / 1000)
    nets = mlp(), mlp(device="cpu")
    for net in nets:
        for _ in range(2):
            net.step(X, Y), net.predict(X[:1])
    assert nets[0].device == "cuda"
    assert_allclose(*map(host_weights, nets), atol=1e-5)
    for _ in range(10):
        nets[0].predict(X[:1])
    assert nets[0].device == "cpu"


def test_data_on_the_card_is_worked_on_there(gpu):
    net = mlp()
    assert type(net.predict(gpu.asarray(X[:1]))) is gpu.ndarray
    assert net.device == "cuda"


def test_bad_data_is_named_after_a_move(slow_cpu):
    x = X.copy()
    x[4, 1] = np.nan
    with pytest.raises(ValueError, match="row 4, column 1, holds NaN"):
        mlp().predict(x)


def test_what_keeps_it_on_the_cpu(slow_cpu):
    shared = xpnn.FCLayer(4, 2)
    nets = [xpnn.Network([layer], "mse") for layer in (DeclaredDense(normal(4, 2)), shared, shared)]
    for net in nets:
        fit(net, X, Y, 1)
        assert net.device == "cpu"


def test_a_full_card_is_passed_over_until_it_has_room(card, monkeypatch):
    monkeypatch.setattr(auto, "SECONDS_TO_START", 0)
    net, devices = mlp(), []
    for card.capacity in (0, 50, 1 << 30):
        net.predict(X)
        devices.append(net.device)
    assert devices == ["cpu", "cpu", "cuda"]
