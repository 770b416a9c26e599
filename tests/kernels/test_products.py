"""Small whole numbers make every product exact, so that these compare with no tolerance."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.support import Rig, both_dtypes, normal
from xpnn_kernels.formulas import activations, arithmetic, updates

sizes = st.sampled_from([1, 3, 7, 129]) | st.integers(1, 140)
parts = st.sampled_from([1, 2, 3, 5])
gaps = st.sampled_from([0, 0, 3, 300])
flags = st.booleans()
endings = pytest.mark.parametrize("ending", ["stored", "fused", "fused_and_stored", "update"])


def whole_numbers(*shape, seed):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(float)


def check_product(dtype, shape, ending, flip_a, flip_b, biased, gap, parts, compiled=True):
    rows, depth, cols = shape
    a, b = whole_numbers(rows, depth, seed=1), whole_numbers(depth, cols, seed=2)
    bias, other = whole_numbers(1, cols, seed=3), whole_numbers(rows, cols, seed=4)
    product = a @ b + biased * bias

    rig = Rig(dtype)
    ops = rig.ops
    operands = rig.input(a, gap, flip_a), rig.input(b, gap, flip_b)
    operands += (rig.input(bias),) if biased else ()
    out, result = rig.output((rows, cols), gap, other if ending == "update" else np.nan)
    if ending == "stored":
        rig.matmul_into(out, *operands)
        expected = [(result, product)]
    elif ending == "update":
        ops.map(updates.sgd, ops.matmul(*operands), out, per_row=[ops.scalar(0.5)], out=[out])
        expected = [(result, other - 0.5 * product)]
    else:
        temporary = ops.matmul(*operands)
        ops.map(arithmetic.add, rig.input(other, gap), temporary, out=[out])
        expected = [(result, other + product)]
        if ending == "fused_and_stored":
            second, kept = rig.output((rows, cols))
            ops.map(arithmetic.copy, temporary, out=[second])
            expected.append((kept, product))
    rig.run(parts, compiled)
    for actual, wanted in expected:
        assert_array_equal(actual, wanted)


@both_dtypes
@endings
@given(shape=st.tuples(sizes, sizes, sizes), rest=st.tuples(flags, flags, flags, gaps, parts))
def test_products_of_any_shape(dtype, ending, shape, rest):
    check_product(dtype, shape, ending, *rest)


@both_dtypes
@endings
@given(size=sizes, cols=sizes | st.integers(1, 600), outer=flags, flip=flags, parts=parts)
def test_products_of_one_sample(dtype, ending, size, cols, outer, flip, parts):
    shape = (size, 1, cols) if outer else (1, size, cols)
    check_product(dtype, shape, ending, outer, flip and not outer, False, 0, parts)


@both_dtypes
@endings
@pytest.mark.parametrize(
    "shape",
    [(50, 1025, 70), (7, 2500, 129), (53, 700, 650), (101, 1030, 300), (301, 5, 33), (1, 2100, 7)],
    ids=str,
)
def test_products_of_several_blocks(dtype, ending, shape):
    for flip_a, flip_b, count in [(0, 0, 1), (1, 0, 2), (0, 1, 3), (1, 1, 5), (1, 1, 1)]:
        check_product(dtype, shape, ending, flip_a, flip_b, count != 2, 0, count)


@both_dtypes
def test_every_size_of_tile(dtype):
    for rows in range(1, 9):
        for cols in (1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 24, 25, 32, 33, 48, 49, 63, 64, 65):
            check_product(dtype, (rows, 3, cols), "stored", False, False, True, 0, 1)


@endings
def test_the_reference_forms_give_the_same(ending):
    check_product("float32", (7, 129, 3), ending, True, True, True, 3, 1, compiled=False)


@both_dtypes
@pytest.mark.parametrize("cols", [200, 300], ids=["threads share the depth", "they do not"])
def test_rounding_is_small_for_any_number_of_parts(dtype, cols):
    a, b = normal(70, 1100).astype(dtype), normal(1100, cols, seed=1).astype(dtype)
    results = []
    for count in (1, 2, 3, 5):
        rig = Rig(dtype)
        out, result = rig.output((70, cols))
        rig.matmul_into(out, rig.input(a), rig.input(b))
        rig.run(count)
        results.append(result)
        error = np.abs(result - a.astype(float) @ b)
        assert (error <= 4 * np.finfo(dtype).eps * (np.abs(a) @ np.abs(b))).all()
        if cols == 300:
            assert_array_equal(result, results[0])


@pytest.mark.parametrize("rows", [1, 5])
def test_nan_passes_through_a_product_and_its_relu(rows):
    a = np.ones((rows, 9))
    a[0, 4] = np.nan
    rig = Rig("float32")
    out, result = rig.output((rows, 7))
    product = rig.ops.matmul(rig.input(a), rig.input(np.ones((9, 7))))
    rig.ops.map(activations.relu, product, out=[out])
    rig.run()
    assert_array_equal(result, a @ np.ones((9, 7)))
