"""Compressed rows are multiplied as they are, and give what dense rows give."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from xpnn import SGD, ActivationLayer, Adam, BaseLayer, FCLayer, Network
from xpnn.backend.cpu import segment

COLS = 3000


class Linear(BaseLayer):
    def __init__(self, size):
        self.add_parameter("weights", np.random.default_rng(1).normal(size=(COLS, size)))

    def forward(self, x):
        return x @ self.weights


def network(size=19, first=None, dtype="float64", **options):
    layers = [first or FCLayer(COLS, size), ActivationLayer("tanh"), FCLayer(size, 1)]
    return Network(layers, "mse", dtype=dtype, seed=0, device="cpu", **options)


def untidy(rows):
    """Whole numbers out of order, with repeats, empty rows, both end columns and int64 indices."""
    random = np.random.default_rng(0)
    starts = np.r_[0, np.cumsum(random.integers(0, 9, rows))]
    columns = random.choice([0, COLS - 1, *range(0, COLS, 37)], starts[-1])
    x = sparse.csr_array((random.integers(1, 4, starts[-1]), columns, starts), (rows, COLS))
    return x, random.normal(size=rows)


@pytest.mark.parametrize("optimizer", [Adam(0.01, l2=0.01), SGD(0.1), SGD(0.1, clip_norm=0.1)])
@pytest.mark.parametrize("how", ["compiled", "threads", "reference", "traced", "one output"])
def test_training_gives_what_dense_rows_give(monkeypatch, optimizer, how):
    if how == "threads":
        monkeypatch.setattr(segment, "WORK_FOR_TWO_THREADS", 1)
    (x, y), size, nets = untidy(121), 1 if how == "one output" else 19, []
    columns = x.indices.copy()
    for given, compiled in ((x, how != "reference"), (x.toarray(), False)):
        nets.append(network(size, Linear(size) if how == "traced" else None, compiled=compiled))
        nets[-1].fit(given, y, 2, 60, optimizer=optimizer, verbose=False)
    assert_allclose(nets[0].layers[0].weights, nets[1].layers[0].weights, atol=1e-11)
    assert_allclose(nets[0].predict(x), nets[1].predict(x.toarray()), atol=1e-10)
    assert_array_equal(x.indices, columns)
    predictions = [c for c in nets[0]._current_runner().cache.values() if c.update is None]
    assert max(call.nbytes for call in predictions) < 121 * COLS


def test_long_sums_of_either_product_keep_their_precision():
    rows, net = 20_000, Network([FCLayer(400_000, 2)], "mse", seed=0, device="cpu")
    net.layers[0].weights = 0.1
    tenths, numbers = np.full(rows, 0.1, np.float32), np.arange(rows)
    one_row = sparse.csr_array((tenths, (0 * numbers, numbers)), (1, 400_000))
    assert_allclose(net.predict(one_row), 200, rtol=5e-6)
    net.layers[0].weights = 0
    one_column = sparse.csr_array((tenths, (numbers, 0 * numbers + 7)), (rows, 400_000))
    net.step(one_column, np.ones((rows, 2)), SGD(1.0))
    assert_allclose(net.layers[0].weights[7], 0.1, rtol=5e-6)


def test_a_repeated_prediction_is_checked_as_the_first_is():
    net, (x, _) = network(), untidy(12)
    x = x.astype(float)
    for start in range(8):
        some = x[start : start + 4]
        assert_allclose(net.predict(some), net.predict(some.toarray()), atol=1e-12)
    some.data[0] = np.nan
    with pytest.raises(ValueError, match="finite"):
        net.predict(some)
    some.data[0], some.indices[0] = 1, COLS
    with pytest.raises(ValueError, match="indices"):
        net.predict(some)
