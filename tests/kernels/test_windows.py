"""The three products of a convolution, and pooling."""

from functools import partial

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.kernels.fenced import Stage, check_kernel, few, sizes
from tests.support import both_dtypes
from xpnn.backend.convolution import _by_channels, _by_neighbours, _by_patches
from xpnn.backend.spatial import FoldMatmul, PatchMatmul, Pool, Unpool
from xpnn.backend.views import Window
from xpnn_kernels.formulas import activations


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


windows = st.builds(lambda size, stride: Window(size, stride), pairs(1, 5), pairs(1, 3))
spares = pairs(0, 9)
# A first layer's few channels; patches of several blocks; a gradient deep enough to split.
LARGE = [
    (7, 1, 6, Window((5, 5), (1, 1)), (23, 23)),
    (2, 130, 70, Window((3, 4), (1, 2)), (5, 6)),
    (3, 3, 300, Window((2, 2), (1, 1)), (9, 9)),
    (2, 130, 5, Window((3, 4), (1, 2), dilation=(2, 3)), (5, 6)),
    (9, 16, 16, Window((3, 3), (1, 1)), (13, 13)),
]


def with_large_cases(test):
    for case in LARGE:
        test = example(case=case)(test)
    return given(case=st.tuples(few, sizes, sizes, windows, spares))(test)


def image_shape(count, channels, window, spare):
    return count, window.span[0] + spare[0], window.span[1] + spare[1], channels


@both_dtypes
@with_large_cases
def test_convolution_and_its_weights_gradient(dtype, case):
    count, channels, filters, window, spare = case

    def record(stage):
        ops, images = stage.ops, stage.input(*image_shape(count, channels, window, spare))
        patches = window.patches(images)
        rows, depth = (int(np.prod(half)) for half in (patches.shape[:3], patches.shape[3:]))
        weights, bias = stage.input(depth, filters), stage.input(1, filters)
        ops.emit(PatchMatmul(patches, weights, bias, stage.output(rows, filters)))
        ops.emit(PatchMatmul(patches, weights, bias, fused := ops.empty((rows, filters))))
        ops.map(activations.relu, fused, out=[stage.output(rows, filters)])
        swapped, error = patches.transpose(3, 4, 5, 0, 1, 2), stage.input(rows, filters)
        ops.emit(PatchMatmul(swapped, error, None, stage.output(depth, filters)))

    check_kernel(dtype, record)


@both_dtypes
@pytest.mark.parametrize("padding", [(0, 0), (1, 1), (4, 2)], ids=str)
@with_large_cases
def test_fold(dtype, padding, case):
    count, channels, filters, window, spare = case
    shape, window = image_shape(count, channels, window, spare), window._replace(padding=padding)

    def record(stage):
        error = stage.input(count * int(np.prod(window.places(*shape[1:3]))), filters)
        weights = stage.input(int(np.prod(window.size)) * channels, filters)
        stage.ops.emit(FoldMatmul(error, weights.T, window, stage.output(*shape)))

    check_kernel(dtype, record)


@both_dtypes
@pytest.mark.parametrize("takes_max", [True, False], ids=["max", "mean"])
@given(
    count=few,
    channels=sizes,
    window=windows,
    spare=spares,
    tiles=st.booleans(),
    padding=pairs(0, 2),
)
def test_pool_and_unpool(dtype, takes_max, count, channels, window, spare, tiles, padding):
    """With so few different values, most maxima are tied."""
    window = window._replace(stride=window.size) if tiles else window
    window = window._replace(
        padding=tuple(np.minimum(padding, np.array(window.size) // 2).tolist())
    )
    shape = image_shape(count, channels, window, spare)
    pooled = count, *window.places(*shape[1:3]), channels

    def record(stage):
        stage.ops.emit(pool := Pool(stage.input(*shape), window, takes_max, stage.output(*pooled)))
        stage.ops.emit(Unpool(pool, stage.input(*pooled), stage.output(*shape)))

    check_kernel(dtype, record, roundings=0 if takes_max else 8)


@both_dtypes
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_maximum_hides_no_nan_or_infinity(dtype, value):
    def record(stage):
        images = stage.numbers(4, 2, 4, 19)
        for sample, (row, col) in enumerate(np.ndindex(2, 2)):
            images[sample, row, col] = value
        images[0, :, 2:] = value
        window = Window((2, 2), (2, 2))
        stage.ops.emit(Pool(stage.given(images), window, True, stage.output(4, 1, 2, 19)))

    check_kernel(dtype, record)


@both_dtypes
@given(case=st.tuples(few, few, few, windows, pairs(0, 2), st.integers(2, 5)))
def test_outputs_computed_with_their_neighbours_are_the_same(dtype, case):
    count, channels, filters, window, padding, group = case
    spare = 3, (2 * group - 1) * window.stride[1] + 2 * padding[1] * (group * window.stride[1] - 1)
    shape, window = image_shape(count, channels, window, spare), window._replace(padding=padding)

    def results(way):
        stage = Stage(dtype)
        images, kernels = stage.input(*shape), stage.input(*window.size, channels, filters)
        out = stage.output(count, *window.places(*shape[1:3]), filters)
        backward = way(stage.ops, images, kernels, stage.input(1, filters), window, out)
        for gradient in backward(stage.input(*out.shape)):
            stage.ops.copy(gradient, stage.output(*gradient.shape))
        stage.rig.run(parts=2)
        return np.hstack(stage.results)

    assert_array_equal(results(partial(_by_neighbours, count=group)), results(_by_patches))


@given(case=st.tuples(few, sizes, windows, spares, pairs(0, 6), pairs(1, 3)))
def test_a_depthwise_convolution_and_its_gradients(case):
    count, channels, window, spare, padding, dilation = case
    window = window._replace(padding=padding, dilation=dilation)
    shape = image_shape(count, channels, window, spare)

    def record(stage):
        images, kernels = stage.input(*shape), stage.input(*window.size, 1, channels)
        out = stage.output(count, *window.places(*shape[1:3]), channels)
        backward = _by_channels(stage.ops, images, kernels, stage.input(1, channels), window, out)
        for gradient in backward(stage.input(*out.shape)):
            stage.ops.copy(gradient, stage.output(*gradient.shape))

    check_kernel("float32", record)
