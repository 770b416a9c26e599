"""Long float32 sums against float64. Equal terms are the worst case: all round the same way."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.kernels.fenced import Stage
from tests.support import both_paths, normal
from xpnn.backend.operations import Matmul, ScatterAdd, SumColumns
from xpnn.backend.spatial import Pool, Unpool
from xpnn.backend.views import Window
from xpnn.backend.winograd import WinogradGradient
from xpnn_kernels.formulas import arithmetic, losses, updates

LONG = 2**17 + 77
SUMS, PRODUCTS = 1e-6, 4e-6
pytestmark = both_paths


@pytest.fixture(params=[0, 1], ids=["equal", "offset"])
def terms(request):
    """Makes float64 arrays of numbers that float32 holds exactly."""
    return lambda *shape: np.float32(100.1 + request.param * normal(*shape)).astype(float)


def check(record, expected, compiled, tolerance=SUMS):
    """`record(stage, out)` emits the operations."""
    for parts in (1, 3) if compiled else (1,):
        stage = Stage("float32")
        record(stage, stage.output(*expected.shape))
        stage.rig.run(parts, compiled)
        assert_allclose(stage.results[0].reshape(expected.shape), expected, rtol=tolerance)


@pytest.mark.parametrize("cols", [255, 257, 512, 529, LONG])
def test_along_rows(terms, cols, compiled):
    x = terms(2, cols)

    def record(stage, out):
        stage.ops.map(updates.sum_of_squares, stage.given(x), out=[out])

    check(record, (x * x).sum(axis=1, keepdims=True), compiled)


def test_a_softmax_and_its_loss(terms, compiled):
    logits = terms(2, LONG)
    logits[:, 0] += 1
    target = np.full(logits.shape, 2.0**-17)
    surprise = np.log(np.exp(logits).sum(axis=1, keepdims=True)) - logits

    def record(stage, out):
        inputs = stage.given(logits), stage.given(target)
        stage.ops.map(losses.cross_entropy, *inputs, per_row=[stage.ops.scalar(1)], out=[out])

    check(record, (target * surprise).sum(axis=1, keepdims=True), compiled)


@pytest.mark.parametrize("rows", [32, 33, 1000, LONG])
@pytest.mark.parametrize("cols", [1, 19])
def test_down_columns(terms, rows, cols, compiled):
    x = terms(rows, cols)

    def by_formula(stage, out):
        stage.ops.emit(SumColumns(arithmetic.copy, (stage.given(x),), (), (out,)))

    def as_for_a_bias(stage, out):
        stage.ops.copy(stage.ops.sum_rows(stage.given(x)), out)

    for record in (by_formula, as_for_a_bias):
        check(record, x.sum(axis=0, keepdims=True), compiled)


@pytest.mark.parametrize("shape", [(1, 5), (3, 1), (3, 5)], ids=str)
@pytest.mark.parametrize("flip", [False, True])
def test_the_depth_of_a_product(terms, shape, flip, compiled):
    a, b, bias = terms(shape[0], LONG), terms(LONG, shape[1]), np.full((1, shape[1]), 2.0**20)

    def record(stage, out):
        operands = stage.rig.input(a, 0, flip), stage.given(b), stage.given(bias)
        stage.ops.emit(Matmul(*operands, out))

    check(record, a @ b + bias, compiled, PRODUCTS)


def test_the_tiles_of_a_convolutions_gradient(compiled):
    """Copies of one image give that many times its gradient."""
    image, error, copies = normal(1, 6, 6, 2), normal(1, 4, 4, 3, seed=1), 20_011
    one = np.empty((36, 2, 3))
    WinogradGradient(image, error, (0, 0), one).reference(lambda array: array)
    stage = Stage("float32")
    operands = (stage.given(array.repeat(copies, axis=0)) for array in (image, error))
    stage.ops.emit(WinogradGradient(*operands, (0, 0), stage.output(*one.shape)))
    stage.rig.run(1, compiled)
    limit = PRODUCTS * np.abs(one).max()
    assert_allclose(stage.results[0].reshape(one.shape) / copies, one, rtol=0, atol=limit)


@pytest.mark.parametrize("count", [4, LONG], ids=["threads share the rows", "or the table"])
def test_frequent_tokens(terms, count, compiled):
    tokens = np.r_[[0] * 32, [1] * 33, np.random.default_rng(0).integers(2, 4, LONG)]
    rows, expected = terms(len(tokens), 3), np.zeros((count, 3))
    tokens[tokens == 3] = count - 1
    np.add.at(expected, tokens, rows)

    def record(stage, out):
        stage.ops.emit(ScatterAdd(stage.given(rows), stage.given(tokens[:, None]), out))

    check(record, expected, compiled)


def test_the_gradient_of_many_overlapping_windows(terms, compiled):
    error, side = terms(2, 40, 40, 3), 30
    padded = np.pad(error, [(0, 0), (side - 1,) * 2, (side - 1,) * 2, (0, 0)])
    expected = sliding_window_view(padded, (side, side), (1, 2)).mean(axis=(4, 5))

    def record(stage, out):
        window = Window((side, side), (1, 1))
        pool = Pool(stage.input(*out.shape), window, False, stage.ops.empty(error.shape))
        stage.ops.emit(Unpool(pool, stage.given(error), out))

    check(record, expected, compiled)


def test_the_means_of_images_and_sequences(terms, compiled):
    images, sequences = terms(1, 3, 600, 600), terms(2, LONG, 3)
    for layer, x, expected in [
        (xpnn.GlobalAvgPool(), images, images.mean(axis=(2, 3))),
        (xpnn.GlobalAvgPool(), sequences, sequences.mean(axis=1)),
        (xpnn.AvgPool2D(300), images, images.reshape(1, 3, 2, 300, 2, 300).mean(axis=(3, 5))),
    ]:
        assert_allclose(layer.forward(np.float32(x)), expected, rtol=SUMS)
        assert_allclose(xpnn.Network([layer], compiled=compiled).predict(x), expected, rtol=SUMS)


def test_batch_statistics(terms, compiled):
    x, layer = terms(LONG, 3), xpnn.BatchNorm(3, momentum=1)
    xpnn.Network([layer], "mse", compiled=compiled).fit(x, x, 1, LONG, verbose=False)
    assert_allclose(layer.running_mean, x.mean(axis=0), rtol=1e-7)
    assert_allclose(layer.running_var, x.var(axis=0, ddof=1), rtol=SUMS, atol=1e-12)


@pytest.mark.parametrize("width", [7, 100, LONG])
def test_equal_values_are_normalised_to_zero(width, compiled):
    x = np.repeat([[0.1], [1000.1], [-12345.678]], width, axis=1)
    assert_array_equal(xpnn.Network([xpnn.LayerNorm(width)], compiled=compiled).predict(x), 0)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_a_sum_keeps_what_is_not_finite(bad, compiled):
    x = np.ones((2, 2000))
    x[0, 0] = x[1, -1] = bad

    def record(stage, out):
        stage.ops.map(updates.sum_of_squares, stage.given(x), out=[out])

    check(record, np.full((2, 1), bad), compiled)
