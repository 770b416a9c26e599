"""Whole training steps on the GPU, against the CPU's reference operations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.cuda.networks import LAYERS, ROWS, Case, assert_trains_as_on_the_cpu, dense, host_weights
from tests.support import LOSSES, fit, mlp, normal, regression
from xpnn.backend.cuda import stages
from xpnn.data.samples import Samples

OPTIMIZERS = [
    xpnn.SGD(0.05, momentum=0.9, clip_norm=0.1),
    xpnn.SGD(0.05, momentum=0.9, nesterov=True),
    xpnn.RMSprop(0.01),
    xpnn.AdamW(0.01, weight_decay=0.5),
    xpnn.Adam(0.01, l2=0.1),
    xpnn.SGD(xpnn.StepDecay(0.1, 1, 0.5)),
]


@pytest.fixture
def tune(gpu, monkeypatch):
    """Changes the limits, so that tiny shapes take the paths of large ones."""

    def change(**limits):
        usual = stages.tuning_for
        monkeypatch.setattr(stages, "tuning_for", lambda *args: usual(*args)._replace(**limits))

    return change


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer(gpu, name):
    assert_trains_as_on_the_cpu(LAYERS[name])


@pytest.mark.parametrize("name", ["dense", "convolutions", "normalised images", "transformer"])
def test_every_product_by_cublas_and_sums_in_runs(tune, name):
    tune(most_own_work=0, rows_a_sum=4)
    assert_trains_as_on_the_cpu(LAYERS[name], epochs=1)


@pytest.mark.parametrize("name", LAYERS)
def test_the_reference_operations_on_cupy(gpu, name):
    assert_trains_as_on_the_cpu(LAYERS[name], batch_size=2, compiled=False)


@pytest.mark.parametrize(("loss", "optimizer"), [*zip(LOSSES, OPTIMIZERS, strict=True)], ids=LOSSES)
def test_every_loss_and_optimizer(gpu, loss, optimizer):
    case = Case(dense(), ROWS, (2,), loss, optimizer)
    assert_trains_as_on_the_cpu(case, fit_options={"sample_weight": [1, 3, 0.5]})


def test_muon(gpu):
    case = Case(dense(), ROWS, (2,), "mse", xpnn.Muon(0.02, ns_steps=2))
    assert_trains_as_on_the_cpu(case, epochs=1)


def test_twenty_steps_with_a_short_last_batch_validation_and_a_metric(gpu):
    case = Case(dense("relu"), normal(12, 3), (2,), "cross_entropy", xpnn.Adam(0.01))
    options = {"validation": 0.2, "metrics": ["accuracy"]}
    assert_trains_as_on_the_cpu(case, epochs=5, fit_options=options)


def test_one_row_a_step(gpu):
    assert_trains_as_on_the_cpu(LAYERS["dense"], epochs=1, batch_size=1)


@pytest.mark.parametrize("most_own_work", [0, 1000], ids=["cublas", "own products"])
def test_float64(tune, most_own_work):
    tune(most_own_work=most_own_work)
    assert_trains_as_on_the_cpu(LAYERS["dense"], tolerance=1e-12, dtype="float64")


def test_layers_too_wide_to_chain(tune):
    tune(most_chained_weights=0)
    assert_trains_as_on_the_cpu(Case(dense(hidden=70), ROWS, (2,)), epochs=1)


@pytest.mark.parametrize("limit", ["rows_a_sum", "most_chained_weights", "most_own_work"])
def test_a_loop_in_one_launch_or_in_several_at_each_time(tune, limit):
    tune(**{limit: 3})
    case = Case(lambda: [xpnn.GRU(2, 2, bidirectional=True)], normal(3, 3, 2), (3, 4))
    assert_trains_as_on_the_cpu(case, epochs=1, predicts=False)


def test_graph_replay_equals_launching_step_by_step(tune, monkeypatch):
    """With dropout, a schedule, cuBLAS and a short last batch, bit for bit."""
    from xpnn.backend.cuda.segment import GraphSegment

    tune(most_own_work=40)
    x, y = regression(rows=5)
    results = []
    for uses_graphs in (True, False):
        monkeypatch.setattr(GraphSegment, "uses_graphs", uses_graphs)
        net = mlp(dropout=0.3, device="cuda")
        history = fit(net, x, y, 3, 2, optimizer=xpnn.Adam(xpnn.CosineDecay(0.05, 9)))
        results.append(np.append(host_weights(net), history.loss))
    assert np.isfinite(results[0]).all()
    assert_array_equal(*results)


def test_an_epoch_is_one_graph_of_two_launches_a_step_and_one_wait(card):
    net, costs = mlp(device="cuda"), []
    for steps in (2, 5):
        x, y = regression(rows=2 * steps)
        marks = []
        fit(
            net,
            x,
            y,
            3,
            2,
            callbacks=[
                lambda *_, marks=marks: marks.append((card.launches, card.replays, card.waits))
            ],
        )
        costs.append(np.subtract(marks[2], marks[1]).tolist())
    assert costs == [[4, 1, 1], [10, 1, 1]]


def test_the_next_epoch_is_shuffled_while_the_card_works(card, monkeypatch):
    seen, order = [], Samples.order

    def watched(samples, random):
        seen.append((card.launches, card.waits))
        return order(samples, random)

    monkeypatch.setattr(Samples, "order", watched)
    ends = []
    fit(
        mlp(device="cuda"),
        *regression(rows=4),
        3,
        2,
        callbacks=[lambda *_: ends.append((card.launches, card.waits))],
    )
    assert seen[1:] == [(launches, waits - 1) for launches, waits in ends[:2]]


def test_a_graph_is_not_replayed_on_the_last_data(gpu):
    nets = mlp(device="cuda"), mlp(device="cpu")
    inputs = [normal(2, 4, seed=seed).astype(np.float32) for seed in range(2)]
    held = [gpu.asarray(x) for x in inputs]
    for index in (0, 0, 0, 1, 1, 0):
        assert_allclose(
            nets[0].predict(held[index]).get(), nets[1].predict(inputs[index]), atol=1e-5
        )


@pytest.mark.parametrize(
    ("precision", "error"), [("full", 1e-5), ("tf32", 3e-3), ("bfloat16", 3e-2)]
)
def test_precision_bounds_the_error_of_large_products(tune, precision, error):
    tune(most_own_work=0)
    net, x = mlp(64, 8, device="cuda", precision=precision), normal(8, 64)
    exact = x @ net.layers[0].weights.get()
    assert np.abs(net.predict(x) - exact).max() < error * np.abs(exact).max()


def test_precision_reaches_cublas(card, monkeypatch):
    monkeypatch.setattr(stages, "tuning_for", lambda *_: stages.Tuning(4, most_own_work=0))
    x = normal(2, 4)
    full, tf32, bfloat16 = (
        mlp(device="cuda", precision=p).predict(x) for p in ("full", "tf32", "bfloat16")
    )
    assert 0 < np.abs(tf32 - full).max() < np.abs(bfloat16 - full).max()


def test_divergence_is_seen_and_undone(gpu):
    net = mlp(activation="relu", device="cuda")
    before = host_weights(net)
    x, y = regression(rows=4)
    with pytest.raises(xpnn.DivergenceError):
        fit(net, 1e10 * x, y, 2, 2, optimizer=xpnn.SGD(1e20))
    assert_array_equal(host_weights(net), before)


def test_a_weight_that_is_lost_while_the_loss_is_not_is_seen(gpu):
    net, (x, y) = mlp(4, 2, device="cuda"), regression(rows=2)
    with pytest.raises(xpnn.DivergenceError):
        fit(net, 1e3 * x, y, 1, 2, optimizer=xpnn.SGD(1e37))
    assert np.isfinite(host_weights(net)).all()
