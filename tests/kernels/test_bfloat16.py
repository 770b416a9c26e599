"""Products in bfloat16. Where the processor has none, the same calls must give float32."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.support import Rig, assert_close, assert_same_weights, fit, mlp, normal, regression
from xpnn import Adam, CosineDecay, datasets
from xpnn_kernels.cpu.target import host

sizes = st.sampled_from([32, 33, 129, 1100]) | st.integers(32, 200)


def rounded(values):
    """To the nearest bfloat16, with ties to even."""
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32).astype(float)


def quietly(*widths, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "this CPU has no bfloat16")
        return mlp(*widths, **options)


@given(
    shape=st.tuples(sizes, sizes, sizes),
    flips=st.tuples(st.booleans(), st.booleans()),
    gap=st.sampled_from([0, 3]),
    parts=st.sampled_from([1, 2, 3, 5]),
)
def test_operands_are_rounded_and_sums_are_not(shape, flips, gap, parts):
    rows, depth, cols = shape
    a, b = normal(rows, depth).astype(np.float32), normal(depth, cols, seed=1).astype(np.float32)
    rig = Rig("float32")
    rig.ops.may_round = host().has_bfloat16
    out, result = rig.output((rows, cols), gap)
    rig.ops.copy(rig.ops.matmul(rig.input(a, gap, flips[0]), rig.input(b, gap, flips[1])), out)
    rig.run(parts)
    expected = rounded(a) @ rounded(b) if host().has_bfloat16 else a.astype(float) @ b
    assert_close(result, expected, "float32")


@pytest.mark.parametrize(("precision", "dtype"), [("tf32", "float32"), ("bfloat16", "float64")])
def test_a_precision_that_is_not_to_be_had_says_so_and_changes_nothing(precision, dtype):
    with pytest.warns(UserWarning, match=f"no {precision}; using full {dtype}"):
        net = mlp(40, 40, 40, precision=precision, dtype=dtype, device="cpu")
    full = mlp(40, 40, 40, dtype=dtype, device="cpu")
    for each in (net, full):
        fit(each, *regression(64, 40, 40), batch_size=64)
    assert_same_weights(net, full)


def test_repeated_predictions_agree():
    net, x = quietly(40, 40, precision="bfloat16", device="cpu"), normal(32, 40)
    first = net.predict(x)
    for _ in range(5):
        assert_array_equal(net.predict(x), first)
    is_full = np.array_equal(first, mlp(40, 40, device="cpu").predict(x))
    assert is_full != host().has_bfloat16


def test_mnist_ends_within_a_fifth_of_a_point_of_float32(data_folder):
    x, y, x_test, y_test = datasets.load_mnist(data_folder / "mnist")
    scores = []
    for precision in ("full", "bfloat16"):
        net = quietly(
            784, 256, 128, 10, activation="relu", loss="cross_entropy", precision=precision
        )
        fit(net, x, y, 10, 128, optimizer=Adam(CosineDecay(2e-3, 4690)))
        scores.append(net.evaluate(x_test, y_test, metric="accuracy"))
    assert min(scores) > 0.975
    assert abs(scores[0] - scores[1]) <= 0.002
