"""Whole steps: the compiled plan against the reference operations, and what a step allocates."""

import gc
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import sparse

from tests.support import (
    ACTIVATIONS,
    LOSSES,
    Rig,
    assert_close,
    assert_same_weights,
    both_dtypes,
    fit,
    in_parts,
    mlp,
    normal,
    regression,
    targets_for,
    weights_of,
)
from xpnn import SGD
from xpnn_kernels.formulas import activations, arithmetic, updates

widths = st.sampled_from([1, 7, 129]) | st.integers(1, 40)


@both_dtypes
@settings(max_examples=60)
@given(
    sizes=st.lists(widths, min_size=2, max_size=4),
    batch_size=st.sampled_from([1, 3, 32]),
    activation=st.sampled_from(ACTIVATIONS),
    loss=st.sampled_from(LOSSES),
    dropout=st.sampled_from([0, 0.3]),
    extras=st.sampled_from([{}, {"momentum": 0.5}, {"clip_norm": 0.1}]),
    weighted=st.booleans(),
    parts=st.sampled_from([1, 2, 3, 5]),
)
def test_compiled_training_equals_the_reference(
    dtype, sizes, batch_size, activation, loss, dropout, extras, weighted, parts
):
    sizes[-1] += loss == "cross_entropy" and sizes[-1] == 1
    rows = 2 * batch_size + 2  # a short last batch
    x, y = normal(rows, sizes[0]) / 2, targets_for(loss, rows, sizes[-1])
    weights = np.arange(rows) if weighted else None
    results = []
    for compiled in (True, False):
        options = {"activation": activation, "dropout": dropout, "loss": loss, "dtype": dtype}
        net = mlp(*sizes, compiled=compiled, **options)
        with in_parts(parts):
            optimizer = SGD(0.01, **extras)
            history = fit(net, x, y, 1, batch_size, optimizer=optimizer, sample_weight=weights)
            score = net.evaluate(x, y, sample_weight=weights)
            results.append((history.loss, weights_of(net), net.predict(x), score))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize("parts", [2, 3, 5])
@pytest.mark.parametrize(
    ("sizes", "batch_size"),
    [
        ((40, 129, 70, 7), 33),
        ((300, 520, 5), 4),
        ((9, 200, 130, 130, 3), 7),
        ((20, 130, 130, 130, 2), 400),
    ],
)
def test_many_steps_on_many_threads_have_no_race(parts, sizes, batch_size):
    """A team gives the bits of one thread doing its parts in turn. Parts only reorder the sums."""

    def trained(count, together):
        net = mlp(*sizes, dropout=0.2, dtype="float64")
        autotuner = mock.Mock(together=together, is_brief=False, cut=lambda steps: steps)
        with (
            in_parts(count),
            mock.patch("xpnn_kernels.cpu.program.Autotuner", return_value=autotuner),
        ):
            fit(net, *regression(400, sizes[0], sizes[-1]), 5, batch_size)
        return net

    team = trained(parts, together=True)
    assert_same_weights(team, trained(parts, together=False))
    assert_close(weights_of(team), weights_of(trained(1, together=False)), "float64", roundings=1e4)


@pytest.mark.parametrize("parts", [1, 3])
def test_a_product_is_not_fused_past_a_write_to_its_operand(parts):
    a, b = np.arange(35.0).reshape(5, 7), np.arange(63.0).reshape(7, 9)
    rig = Rig("float32")
    (operand, doubled), (out, result) = rig.output(b.shape, start=b), rig.output((5, 9))
    product = rig.ops.matmul(rig.input(a), operand)
    rig.ops.map(arithmetic.add, operand, operand, out=[operand])
    rig.ops.map(activations.relu, product, out=[out])
    rig.run(parts)
    assert_array_equal(result, a @ b)
    assert_array_equal(doubled, 2 * b)


def peak_bytes(work):
    """Measured on the second call, since the first compiles and records."""
    work()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_run_of_steps_allocates_nothing():
    rig = Rig("float32", steps=500)
    ops = rig.ops
    weights, values = rig.output((64, 64), start=1)
    x = rig.gather(np.ones((9, 64), np.uint8), np.zeros((500, 32), int))
    hidden = ops.map(activations.tanh, ops.matmul(x, weights))
    ops.map(
        updates.sgd, ops.matmul(x.T, hidden), weights, per_row=[ops.scalar(1e-5)], out=[weights]
    )
    plan = rig.prepared()
    assert peak_bytes(lambda: plan.run(500)) < 500  # the call's own arguments: under a byte a step
    assert values == pytest.approx(1 - 1000 * 32e-5, rel=1e-3)


def test_fit_allocates_no_activations():
    x, y = regression(2048, 4, 2)
    net = mlp(4, 512, 2, dropout=0.1)
    assert peak_bytes(lambda: fit(net, x, y, 3, 512)) < 512 * 512 * 4 / 4


@pytest.mark.parametrize("source", ["float32", "float64", "uint8", "float16"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_data_set_is_never_copied(source, order):
    x, y = np.ones((4000, 1000), source, order), np.arange(4000) % 2
    net = mlp(1000, 2, loss="cross_entropy")

    def work():
        fit(net, x, y, 1, 32, validation=0.25, metrics=["accuracy"], sample_weight=1 + y)
        net.predict(x)

    assert peak_bytes(work) < x.nbytes / 4


@pytest.mark.parametrize("batch_size", [8, 300])
@pytest.mark.parametrize(
    "form",
    [sparse.csr_array, np.asfortranarray, lambda x: x.astype("f2"), lambda x: x.astype(">f4")],
    ids=["sparse", "columns", "halves", "big-endian"],
)
def test_threads_give_the_same_bits_for_any_form_of_the_data(form, batch_size):
    x, y = (array.astype("f2").astype("f4") for array in regression(600, 400, 5))
    nets = [mlp(400, 128, 5, activation="relu") for _ in range(2)]
    with in_parts(2):
        for net, data in zip(nets, (x, form(x)), strict=True):
            fit(net, data, y, 1, batch_size)
    assert_same_weights(*nets)


def test_a_dropped_step_is_freed_without_the_cycle_collector():
    net = mlp(400, 128, 5, activation="relu")
    gc.disable()
    try:
        fit(net, *regression(64, 400, 5), 1, 64)
        net.predict(regression(64, 400, 5)[0])
        steps = net._current_runner().cache
        arenas = [weakref.ref(step.plan.arena.base) for step in steps.values()]
        steps.clear()
        assert [arena() is None for arena in arenas] == [True, True]
    finally:
        gc.enable()
