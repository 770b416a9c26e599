"""Whatever is fused must come out as it would have, one operation after another."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.support import normal
from xpnn.backend.cuda import stages
from xpnn.backend.cuda.cards import FALLBACK
from xpnn.backend.cuda.schedule import MOST_STAGES
from xpnn.backend.operations import ScatterAdd
from xpnn.backend.recorder import Recorder
from xpnn_kernels.formulas import activations, arithmetic

REAL = np.dtype(np.float32)
STRIDES = {"a repeated row": (0, 1), "every other column": (8, 2), "a turned result": (8, 1)}
with_fixtures = settings(
    max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def assert_as_reference(gpu, record, **limits):
    """`record(ops)` returns the tensors to compare, after two steps."""
    from xpnn.backend.cuda.plan import CudaPlan

    results = []
    for tuning in (stages.tuning_for(REAL)._replace(**limits), None):
        ops = Recorder(gpu, REAL, training=True, steps=2)
        kept = []
        for tensor in record(ops):
            table, entry = ops.results(tensor.shape)
            ops.copy(tensor, entry)
            kept.append(table)
        plan = CudaPlan(ops.operations, REAL, "full", tuning)
        plan.arena.fill(0xFF)
        plan.prepare({}, 1)
        plan.run(2)
        results.append([table.get() for table in kept])
    for fused, reference in zip(*results, strict=True):
        assert_allclose(fused, reference, rtol=1e-4, atol=1e-4, equal_nan=False)
    return plan


def _rotated(ops, a, b):
    out = ops.empty(a.shape)
    ops.copy(a[1:], out[:-1])
    ops.copy(b[:1], out[-1:])
    return out


def _sum_about_a_sum(ops, x):
    return ops.sum_columns(arithmetic.multiply, x, ops.sum_columns(activations.tanh, x))


MOVES = [
    lambda ops, a, b: ops.matmul(a, b),
    lambda ops, a, b: ops.matmul(a.T, b, b[:1]),
    lambda ops, a, b: ops.matmul(a, b.T),
    lambda ops, a, b: ops.map(activations.tanh, a),
    lambda ops, a, b: ops.map(activations.softmax, a),
    lambda ops, a, b: ops.map(arithmetic.add, a, b, out=[b]),
    lambda ops, a, b: ops.map(arithmetic.multiply, a, per_row=[b[:, 1:2]]),
    lambda ops, a, b: ops.map(arithmetic.add, a, ops.sum_columns(activations.tanh, b)),
    lambda ops, a, b: ops.map(arithmetic.add, a, _sum_about_a_sum(ops, b)),
    lambda ops, a, b: ops.contiguous(a.T),
    _rotated,
]


@with_fixtures
@given(
    program=st.lists(
        st.tuples(st.sampled_from(MOVES), st.integers(1, 3), st.integers(1, 3)),
        min_size=2,
        max_size=7,
    ),
    limits=st.sampled_from(
        [{}, {"most_chained_weights": 0}, {"most_own_work": 0}, {"rows_a_sum": 2}]
    ),
)
def test_any_program(gpu, program, limits):
    def record(ops):
        values = [ops.constant(normal(3, 3, seed=seed) / 3) for seed in range(3)]
        for move, first, second in program:
            values.append(move(ops, values[-first], values[-second]))
        return values[-2:]

    assert_as_reference(gpu, record, **limits)


def _matrices(ops, shape, flip, gap):
    """With a gap before and after each row, which sets how they are aligned."""
    *stack, height, width = (*shape[:-2], shape[-1], shape[-2]) if flip else shape
    whole = ops.constant(normal(*stack, height, width + 2 * gap))
    stored = whole[(slice(None),) * (len(shape) - 1) + (slice(gap, gap + width),)]
    return stored.transpose(*range(len(stack)), -1, -2) if flip else stored


@settings(with_fixtures, max_examples=80)
@given(
    sizes=st.tuples(
        st.sampled_from([1, 2, 3, 6, 8, 35, 67]),
        st.sampled_from([1, 3, 4, 10, 19, 40]),
        st.sampled_from([1, 2, 5, 6, 12, 18]),
    ),
    stack=st.sampled_from([(), (), (2,), (2, 1)]),
    flips=st.tuples(st.booleans(), st.booleans()),
    gap=st.sampled_from([0, 1, 2, 4]),
    limits=st.sampled_from([{}, {"most_chained_weights": 0}, {"most_own_work": 0}]),
)
def test_products_of_any_shape_order_and_alignment(gpu, sizes, stack, flips, gap, limits):
    rows, depth, cols = sizes
    assume(rows * depth * cols < 3000)

    def record(ops):
        a = _matrices(ops, (*stack, rows, depth), flips[0], gap)
        b = _matrices(ops, (*stack, depth, cols), flips[1], gap)
        return [ops.batched_matmul(a, b) if stack else ops.matmul(a, b, ops.constant(normal(cols)))]

    assert_as_reference(gpu, record, **limits)


@pytest.mark.parametrize("oddity", ["a repeated row", "every other column", "a turned result"])
def test_a_large_product_reaches_cublas_however_it_lies(card, oddity):
    def record(ops):
        a, b = ops.constant(normal(1, 2, 3, 8)), ops.constant(normal(1, 2, 4, 3))
        a = replace(a, shape=(1, 2, 3, 4), strides=(48, 24, *STRIDES[oddity]))
        out = ops.empty((1, 2, 3, 3))
        ops.batched_matmul(a, b, out.transpose(0, 1, 3, 2) if "turned" in oddity else out)
        return [out]

    import cupy

    assert_as_reference(cupy, record, most_own_work=0)
    assert card.products == 2


@with_fixtures
@given(
    tokens=st.lists(
        st.sampled_from([0, 1, 1, 1, 1, 4, 7, 200, -3, np.nan]), min_size=1, max_size=40
    ),
    shape=st.tuples(st.sampled_from([1, 8, 130]), st.sampled_from([1, 5])),
    limits=st.sampled_from([{}, {"first_sorted_run": 3, "few_repeats": 2}]),
)
def test_an_embeddings_gradient_for_any_tokens(gpu, tokens, shape, limits):
    def record(ops):
        rows, out = ops.constant(normal(len(tokens), shape[1])), ops.empty(shape)
        ops.emit(ScatterAdd(rows, ops.constant(np.c_[tokens]), out))
        return [out]

    assert_as_reference(gpu, record, **limits)


@pytest.mark.parametrize("rows_read", [slice(0, 3), slice(1, 4), slice(0, 6, 2)], ids=str)
def test_rows_of_another_block_are_waited_for(gpu, rows_read):
    def record(ops):
        memory, weights = ops.zeros((6, 2)), ops.constant(normal(2, 2))
        product = ops.matmul(ops.map(activations.tanh, ops.constant(normal(3, 2))), weights)
        ops.map(activations.softmax, product, out=[memory[1:4]])
        return [ops.map(activations.softmax, memory[rows_read])]

    assert_as_reference(gpu, record)


def test_a_chain_too_long_for_one_kernel(gpu):
    def record(ops):
        value, weights = ops.constant(normal(2, 2)), ops.constant([[0.6, 0.8], [-0.8, 0.6]])
        for _ in range(MOST_STAGES + 1):
            value = ops.matmul(value, weights)
        return [value]

    assert_as_reference(gpu, record)


def test_a_formula_with_no_kernel_runs_on_cupy_and_says_so(gpu):
    def record(ops):
        x = ops.map(activations.tanh, ops.constant(normal(2, 3)))
        return [ops.map(activations.softmax, ops.map(lambda x: (np.cbrt(x), x + 1), x)[0])]

    with pytest.warns(RuntimeWarning, match=f"{FALLBACK} for this Map"):
        assert_as_reference(gpu, record)
