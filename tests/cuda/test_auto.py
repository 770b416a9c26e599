"""`device="auto"` chooses by the work."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import xpnn
from tests.cuda.networks import host_weights
from tests.support import DeclaredDense, fit, mlp, normal, regression
from xpnn.backend.cuda import worth
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem
from xpnn.bench.workloads import WORKLOADS
from xpnn.data.feeds import ArrayFeed
from xpnn.data.samples import checked_samples
from xpnn.runtime import auto, reading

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


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_edits_to_an_array_that_the_user_holds_are_not_lost(slow_cpu, device):
    net = mlp(4, 2)
    there, away = (X[:1], X) if device == "cpu" else (X, X[:1])
    net.predict(there)
    column = net.layers[0].weights[:, 0]
    net.predict(away)
    column[...] = 0
    assert net.device == device
    assert not net.predict(away)[:, 0].any()


def test_a_resumed_fit_goes_on_where_the_whole_one_would_run(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(auto, "seconds_saved", lambda work: work.steps)
    net = mlp()
    net.fit(X, Y, until_epoch=3, callbacks=[lambda net, _: net.epochs_done == 2], verbose=False)
    net.save(tmp_path / "net")
    resumed = xpnn.load(tmp_path / "net")
    resumed.fit(X, Y, until_epoch=3, verbose=False)
    assert (net.device, resumed.device) == ("cuda", "cuda")


def test_a_prediction_cannot_move_a_network_whose_fit_is_placing_its_data(slow_cpu, monkeypatch):
    net, hold_out = mlp(), reading.hold_out

    def interrupted(*arguments):
        net.predict(X[:1])  # as another thread may
        return hold_out(*arguments)

    monkeypatch.setattr(reading, "hold_out", interrupted)
    fit(net, X, Y, 1)
    assert net.device == "cuda"


def wants_gpu(net, x, *training):
    model = net._current_runner().model
    feed = ArrayFeed(checked_samples(x, None, None, model.dtype))
    return auto._seconds_saved(model, auto.Demand(x, feed, *training)) > 0


@pytest.mark.parametrize("threads", [2, 16])
def test_wide_sparse_rows_are_quicker_on_the_cpu(monkeypatch, threads):
    monkeypatch.setattr(worth, "thread_limit", lambda: threads)
    x = sparse.random_array((1000, 20_000), density=1e-3, format="csr", dtype=np.float32, rng=0)
    net = mlp(20_000, 100, 2, device="cpu")
    assert not wants_gpu(net, x, 200, 20)
    assert wants_gpu(net, x.toarray(), 200, 20)


def test_one_row_does_not_call_back_a_network_whose_weights_are_slow_to_read(monkeypatch):
    monkeypatch.setattr(worth, "thread_limit", lambda: 2)
    assert wants_gpu(mlp(2048, 2048, device="cpu"), normal(1, 2048))


class Pooled(xpnn.BaseLayer):
    def __init__(self):
        self.dense = xpnn.FCLayer(2, 1)

    def forward(self, x):
        return self.dense(x.mean(axis=1))


class NeedsNumpy(Pooled):
    def forward(self, x):
        return np.array([[float(total)] for total in x.sum(axis=(1, 2))])


BATCHES = [(normal(2, length, 2), normal(2, 1)) for length in (2, 3)]


def test_traced_code_moves_for_a_source_of_batches(gpu):
    nets = [xpnn.Network([Pooled()], "mse", seed=0, device=one) for one in ("auto", "cpu")]
    for net in nets:
        net.fit(BATCHES, epochs=1, verbose=False)
    assert nets[0].device == "cuda"
    assert_allclose(*map(host_weights, nets), atol=1e-5)


def test_code_that_cannot_be_traced_stays_on_the_cpu_for_a_source_of_batches(gpu):
    net = xpnn.Network([NeedsNumpy()], "mse")
    for _ in range(2):
        net.evaluate(BATCHES)
        assert net.device == "cpu"
