"""Convolution by tiles, against the plain sums in float64."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.fenced import Stage, few, sizes
from tests.support import assert_close, both_dtypes, normal
from xpnn.backend import convolution
from xpnn.backend.ops import Immediate
from xpnn.backend.views import Window
from xpnn.backend.winograd import Winograd

sides = st.tuples(st.integers(3, 14), st.integers(3, 14))
paddings = st.tuples(st.integers(0, 4), st.integers(0, 4))


def results(ops, way, given, images, kernels, bias, padding, dilation=(1, 1)):
    window = Window((3, 3), (1, 1), padding, dilation)
    out = ops.empty((len(images), *window.places(*images.shape[1:3]), kernels.shape[-1]))
    backward = way(ops, given(images), given(kernels), given(bias), window, out)
    return out, *backward(given(normal(*out.shape, seed=3)))


def by_tiles_and_exactly(dtype, case, parts=1, compiled=True, way=convolution._by_tiles):
    count, side, channels, filters, *window = case
    shapes = (count, *side, channels), (3, 3, channels, filters), (1, filters)
    arrays = [normal(*shape, seed=seed).astype(dtype) for seed, shape in enumerate(shapes)]
    stage = Stage(dtype)
    for value in results(stage.ops, way, stage.given, *arrays, *window):
        stage.ops.copy(value, stage.output(*value.shape))
    stage.rig.run(parts, compiled)
    plain = Immediate(np, np.dtype(float), True, None)
    exact = results(plain, convolution._by_patches, plain.constant, *arrays, *window)
    return zip(stage.results, (array.reshape(1, -1) for array in exact), strict=True)


@both_dtypes
@pytest.mark.parametrize(("parts", "compiled"), [(1, True), (3, True), (1, False)])
@example(case=(9, (28, 27), 16, 16, (1, 1)))
@example(case=(5, (9, 13), 128, 70, (1, 0)))
@example(case=(2, (17, 9), 3, 17, (5, 0), (2, 3)))
@given(case=st.tuples(few, sides, sizes, sizes, paddings))
def test_the_output_and_both_gradients(dtype, parts, compiled, case):
    for actual, expected in by_tiles_and_exactly(dtype, case, parts, compiled):
        assert_close(actual, expected, dtype)


@pytest.mark.parametrize("channels", [16, 64])
def test_the_outputs_rounding_is_within_three_times_the_plain_sums(channels):
    def error(way):
        case = 4, (16, 16), channels, channels, (1, 1)
        actual, expected = next(by_tiles_and_exactly("float32", case, way=way))
        return np.std(actual - expected)

    assert error(convolution._by_tiles) < 3 * error(convolution._by_patches)


@pytest.mark.parametrize(
    ("images", "size", "stride", "uses_tiles"),
    [
        ((8, 12, 12, 16), 3, 1, True),
        ((8, 12, 12, 16), 3, 2, False),
        ((8, 12, 12, 16), 5, 1, False),
        ((8, 12, 12, 3), 3, 1, False),
        ((1, 12, 12, 16), 3, 1, False),
        ((99, 2, 2, 16), 3, 1, False),
    ],
)
def test_which_convolutions_use_tiles(images, size, stride, uses_tiles):
    stage, window = Stage("float32"), Window((size, size), (stride, stride), (1, 1))
    stage.ops.lanes = 16
    kernels, bias = stage.input(size, size, images[-1], 16), stage.input(16)
    convolution.convolve(stage.ops, stage.input(*images), kernels, bias, window)
    assert any(isinstance(op, Winograd) for op in stage.ops.operations) == uses_tiles
