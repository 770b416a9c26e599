"""The product that skips zeros: exact on whole numbers, and the dense kernel's bits on any."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.kernels.test_products import (
    check_product,
    endings,
    flags,
    gaps,
    parts,
    sizes,
    whole_numbers,
)
from tests.support import Rig, both_dtypes, normal
from xpnn.backend.cpu import multiply
from xpnn.backend.operations import Matmul

widths = st.sampled_from([49, 64, 100, 128, 150, 160, 161, 300]) | st.integers(49, 400)


def skipping_up_to(most):
    return patch.object(multiply, "most_nonzero", lambda *_: most)


def thinned(array, kept):
    return array * (np.random.default_rng(5).random(array.shape) < kept)


def product(a, b, flip=False, parts=1, **hints):
    rig = Rig(a.dtype)
    out, result = rig.output((len(a), b.shape[1]))
    rig.ops.emit(Matmul(rig.input(a, 0, flip), rig.input(b), None, out, **hints))
    rig.run(parts)
    return result


@both_dtypes
@endings
@given(shape=st.tuples(sizes, sizes, widths), rest=st.tuples(flags, flags, flags, gaps, parts))
def test_products_of_any_shape(dtype, ending, shape, rest):
    with skipping_up_to(64):
        check_product(dtype, shape, ending, *rest)


@both_dtypes
@endings
@pytest.mark.parametrize("shape", [(50, 1025, 70), (53, 700, 650), (128, 1030, 300)], ids=str)
def test_products_of_several_blocks(dtype, ending, shape):
    with skipping_up_to(64):
        for flip_a, flip_b, count in [(0, 0, 1), (1, 0, 2), (0, 1, 3), (1, 1, 1)]:
            check_product(dtype, shape, ending, flip_a, flip_b, count != 2, 0, count)


@both_dtypes
@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("kept", [0, 0.02, 0.5, 1])
@pytest.mark.parametrize("depth", [333, 1333])
def test_the_choice_of_kernel_does_not_change_a_bit(dtype, flip, kept, depth):
    a, b = thinned(normal(101, depth), kept).astype(dtype), normal(depth, 200, seed=1).astype(dtype)
    a[7, 70] = np.nan
    with skipping_up_to(0):
        dense = product(a, b, flip)
    with skipping_up_to(64):
        assert_array_equal(product(a, b, flip), dense)
    assert_array_equal(np.isnan(dense).any(axis=1), np.arange(101) == 7)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize(("kept", "skips"), [(0.15, True), (0.95, False)])
def test_zeros_are_skipped_only_where_there_are_many(flip, kept, skips):
    """Zero times infinity is NaN, which shows whether the zeros were multiplied."""
    a, b = thinned(normal(96, 256), kept).astype(np.float32), np.ones((256, 128))
    a[:, 3], b[3] = 0, np.inf
    assert np.isfinite(product(a, b, flip, trusts_b=True)).all() == skips


@both_dtypes
@given(
    shape=st.tuples(sizes, sizes, st.sampled_from([1, 3]) | widths),
    flips=st.tuples(flags, flags),
    gap=gaps,
    bad=st.sampled_from([np.nan, np.inf, -np.inf]),
    place=st.just(-1) | st.integers(0, 10**5),
    parts=parts,
)
def test_no_zero_hides_what_is_not_finite(dtype, shape, flips, gap, bad, place, parts):
    rows, depth, cols = shape
    a, b = thinned(whole_numbers(rows, depth, seed=1), 0.1), whole_numbers(depth, cols, seed=2)
    b.flat[place % b.size] = bad
    rig = Rig(dtype)
    out, result = rig.output((rows, cols), start=0)
    operands = rig.input(a, 0, flips[0]), rig.input(b, gap, flips[1])
    rig.ops.emit(Matmul(*operands, None, out))
    with skipping_up_to(64):
        rig.run(parts)
    with np.errstate(invalid="ignore"):
        assert_array_equal(result, (a[:, :, None] * b).sum(axis=1))
