"""Each compiled formula against itself run by NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.support import LOSSES, Rig, assert_close, both_dtypes
from xpnn_kernels.formulas import activations, losses, updates
from xpnn_kernels.formulas.dropout import dropout

# A letter an operand. x: any number; p: in (0, 1); r: one for each row; s: one for all rows.
FORMULAS = [
    *((activation.forward, "x") for activation in activations.ACTIVATIONS.values()),
    *((activation.backward, "xx") for activation in activations.ACTIVATIONS.values()),
    *((getattr(losses, name), "xpr") for name in LOSSES),
    (updates.sgd, "xxs"),
    (updates.momentum, "xxxss"),
    (updates.nesterov, "xxxss"),
    (updates.rmsprop, "xxpsss"),
    (updates.adam, "xxxpsssss"),
    (updates.sum_of_squares, "x"),
    (updates.clip_factor, "ps"),
]

any_shape = given(
    rows=st.sampled_from([3, 1, 8, 33]),
    cols=st.sampled_from([129, 1, 7]) | st.integers(1, 70),
    gap=st.sampled_from([0, 3]),
    parts=st.sampled_from([1, 2, 3, 5]),
)


@both_dtypes
@pytest.mark.parametrize(("formula", "kinds"), FORMULAS, ids=[f.__name__ for f, _ in FORMULAS])
@settings(max_examples=15)
@any_shape
def test_kernel_equals_reference(dtype, formula, kinds, rows, cols, gap, parts):
    random = np.random.default_rng(0)
    shapes = {"x": (rows, cols), "p": (rows, cols), "r": (rows, 1), "s": (1, 1)}
    arrays = [
        random.uniform(*((-3, 3) if kind == "x" else (0.1, 0.9)), shapes[kind]).astype(dtype)
        for kind in kinds
    ]
    expected = formula(*arrays)
    expected = expected if isinstance(expected, tuple) else (expected,)

    rig = Rig(dtype)
    tensors = [rig.input(array, gap) for array in arrays]
    outs, results = zip(*(rig.output(array.shape, gap) for array in expected), strict=True)
    count = len(kinds.rstrip("rs"))
    rig.ops.map(formula, *tensors[:count], per_row=tensors[count:], out=outs)
    rig.run(parts)
    for result, wanted in zip(results, expected, strict=True):
        assert_close(result, wanted, dtype)


@both_dtypes
@any_shape
def test_dropout_and_one_hot_equal_their_references(dtype, rows, cols, gap, parts):
    rig = Rig(dtype)
    x, labels = np.ones((rows, cols), dtype), np.arange(rows)[:, None] * 5 % cols
    words = [np.arange(cols)[None], np.arange(rows)[:, None], [[0xDEADBEEF]], [[3 << 30]]]
    words = [np.array(values, np.uint32) for values in words]
    column, *per_row = (rig.ops.constant(values, np.uint32) for values in words)
    (first, dropped), (second, hot) = rig.output(x.shape, gap), rig.output(x.shape, gap)
    per_row.append(rig.ops.scalar(4))
    rig.ops.map(dropout, rig.input(x, gap), column, per_row=per_row, out=[first])
    rig.ops.map(losses.one_hot, rig.input(words[0]), per_row=[rig.input(labels)], out=[second])
    rig.run(parts)
    assert_array_equal(dropped, dropout(x, *words, 4))
    assert_array_equal(hot, np.eye(cols)[labels[:, 0]])


@both_dtypes
@pytest.mark.parametrize("name", activations.ACTIVATIONS)
def test_no_activation_swallows_nan(dtype, name):
    x = np.ones((2, 19))
    x[0, 0] = x[1, -1] = np.nan
    rig = Rig(dtype)
    out, result = rig.output(x.shape, start=0)
    rig.ops.map(activations.ACTIVATIONS[name].forward, rig.input(x), out=[out])
    rig.run()
    assert_array_equal(np.isnan(result), np.isnan(x) | (name == "softmax"))
