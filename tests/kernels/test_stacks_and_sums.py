"""Stacked products with their softmax, sums down columns, and products split by depth."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.fenced import check_kernel, few, sizes
from tests.support import both_dtypes
from xpnn.backend.fusion import FusedMatmul, fuse, is_deep
from xpnn.backend.operations import SumColumns
from xpnn_kernels.formulas import arithmetic, normalisation, sequences, updates

flags = st.booleans()


def heads_of(make, count, heads, rows, cols, flipped=False):
    """As attention has them: side by side in the rows of each sample."""
    if flipped:
        return make(count, cols, heads, rows).transpose(0, 2, 3, 1)
    return make(count, rows, heads, cols).transpose(0, 2, 1, 3)


@both_dtypes
@given(
    stack=st.tuples(few, few), shape=st.tuples(sizes, sizes, sizes), flips=st.tuples(flags, flags)
)
@example(stack=(2, 2), shape=(70, 1100, 300), flips=(False, True))
def test_stacked_products(dtype, stack, shape, flips):
    rows, depth, cols = shape

    def record(stage):
        a = heads_of(stage.input, *stack, rows, depth, flips[0])
        b = heads_of(stage.input, *stack, depth, cols, flips[1])
        stage.ops.batched_matmul(a, b, heads_of(stage.output, *stack, rows, cols))

    check_kernel(dtype, record)


@both_dtypes
@given(stack=st.tuples(few, few), length=sizes, width=sizes, causal=flags)
@example(stack=(2, 1), length=700, width=5, causal=True)
@example(stack=(1, 2), length=50, width=1100, causal=False)
def test_softmax_and_its_gradient_as_a_stacks_epilogue(dtype, stack, length, width, causal):
    def record(stage):
        ops, steps, shape = stage.ops, np.arange(length), (*stack, length, length)

        def scores():
            a = heads_of(stage.input, *stack, length, width)
            return ops.batched_matmul(a, heads_of(stage.input, *stack, width, length, True))

        seen = np.tile(steps, np.prod(stack))[:, None] if causal else [[length]]
        per_row = [stage.given(seen), ops.scalar(0.125)]
        ops.map(
            sequences.attend,
            scores(),
            stage.given(steps),
            per_row=per_row,
            out=[stage.output(*shape)],
        )
        ops.map(
            sequences.attend_backward,
            scores(),
            stage.input(*shape),
            per_row=[stage.input(*shape[:-1], 1), per_row[1]],
            out=[stage.output(*shape)],
        )
        assert [type(operation) for operation in fuse(ops.operations)] == [FusedMatmul] * 2

    check_kernel(dtype, record, roundings=8)


@both_dtypes
@given(rows=sizes | st.integers(1, 3000), cols=sizes, gap=st.sampled_from([0, 3]), by_row=flags)
@example(rows=5, cols=4100, gap=0, by_row=False)
def test_sums_of_columns(dtype, rows, cols, gap, by_row):
    def record(stage):
        error, x = (stage.rig.input(stage.numbers(rows, cols), gap) for _ in range(2))
        statistics = tuple(stage.input(*((rows, 1) if by_row else (1, cols))) for _ in range(2))
        operands = ((error, x), statistics) if by_row else ((error, x, *statistics), ())
        sums = stage.output(1, cols), stage.output(1, cols)
        stage.ops.emit(SumColumns(normalisation.gain_terms, *operands, sums))
        stage.ops.emit(SumColumns(arithmetic.copy, (x,), (), (stage.output(1, cols),)))

    check_kernel(dtype, record)


@both_dtypes
@given(
    shape=st.tuples(sizes, st.integers(1024, 4000), sizes),
    flipped=flags,
    gap=st.sampled_from([0, 3]),
)
def test_deep_products_are_whole_before_their_update(dtype, shape, flipped, gap):
    rows, depth, cols = shape

    def record(stage):
        ops, a = stage.ops, stage.rig.input(stage.numbers(rows, depth), gap, flipped)
        gradient = ops.matmul(a, stage.rig.input(stage.numbers(depth, cols), gap))
        assert is_deep(ops.operations[0])
        weights, out = stage.input(rows, cols), stage.output(rows, cols)
        ops.map(updates.sgd, gradient, weights, per_row=[ops.scalar(0.5)], out=[out])

    check_kernel(dtype, record)
