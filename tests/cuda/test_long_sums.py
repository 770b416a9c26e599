"""Long float32 sums of equal terms, and NaN, in the code that Numba makes for a GPU."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.cuda.model import native, simulated_card
from xpnn.backend.cuda import stages
from xpnn.backend.operations import ScatterAdd
from xpnn.backend.recorder import Recorder
from xpnn.backend.spatial import Pool, Unpool
from xpnn.backend.views import Window
from xpnn_kernels.formulas import arithmetic, updates

REAL, TERM, SIDE = np.dtype(np.float32), float(np.float32(0.1)), 200
LONG, TOKENS = SIDE * SIDE, 4000


@pytest.fixture
def run(optional):
    """Gives the tensor that `record(ops)` returns. Few threads make each one's sum long."""
    for name in ("cupy", "numba_cuda", "greenlet"):
        optional(name)

    def run(record):
        with simulated_card(run_kernel=native.run):
            import cupy

            from xpnn.backend.cuda.plan import CudaPlan

            ops = Recorder(cupy, REAL, training=True)
            tensor = record(ops)
            table, entry = ops.results(tensor.shape)
            ops.copy(tensor, entry)
            plan = CudaPlan(ops.operations, REAL, "full", stages.tuning_for(REAL))
            plan.prepare({}, 1)
            plan.run(1)
            return table.get()[0]

    return run


def terms(ops, *shape):
    return ops.constant(np.full(shape, TERM))


def pool_of(ops, images, size, takes_max=False):
    window = Window(size, (1, 1))
    pool = Pool(images, window, takes_max, ops.empty((1, *window.places(*images.shape[1:3]), 1)))
    ops.emit(pool)
    return pool


def unpooled(ops, pool):
    ops.emit(Unpool(pool, terms(ops, *pool.out.shape), out := ops.empty(pool.images.shape)))
    return out


def one_token(ops):
    tokens = ops.constant(np.zeros((TOKENS, 1)))
    ops.emit(ScatterAdd(terms(ops, TOKENS, 4), tokens, out := ops.empty((1, 4))))
    return out


SUMS = {
    "row": (lambda ops: ops.map(updates.sum_of_squares, terms(ops, 2, LONG)), LONG * TERM**2),
    "column": (lambda ops: ops.sum_columns(arithmetic.copy, terms(ops, LONG, 4)), LONG * TERM),
    "bias": (lambda ops: ops.sum_rows(terms(ops, LONG, 4)), LONG * TERM),
    "token": (one_token, TOKENS * TERM),
    "pool": (lambda ops: pool_of(ops, terms(ops, 1, SIDE, SIDE, 1), (SIDE, SIDE)).out, TERM),
    "unpool": (
        lambda ops: unpooled(ops, pool_of(ops, terms(ops, 1, 1, 1999, 1), (1, 1000)))[:, 0, 999],
        TERM,
    ),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_keeps_its_digits(run, name):
    record, expected = SUMS[name]
    assert_allclose(run(record), expected, rtol=1e-6)


def test_a_sum_keeps_what_is_not_finite(run):
    x = np.ones((2, 40))
    x[:, 0] = np.inf, np.nan
    assert_array_equal(run(lambda ops: ops.map(updates.sum_of_squares, ops.constant(x))), x[:, :1])


def test_the_error_of_a_maximum_goes_to_the_first_nan(run):
    image = np.reshape([5, np.nan, np.nan, 1], (1, 2, 2, 1))
    error = run(lambda ops: unpooled(ops, pool_of(ops, ops.constant(image), (2, 2), True)))
    assert_array_equal(error.ravel(), [0, TERM, 0, 0])
