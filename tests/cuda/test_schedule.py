"""Whatever is fused must come out as it would have, one operation after another."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.support import ROOT, normal
from xpnn.backend.cuda import stages
from xpnn.backend.cuda.lowering import lower
from xpnn.backend.cuda.schedule import MOST_STAGES, schedule
from xpnn.backend.fusion import drop_unused
from xpnn.backend.recorder import Recorder
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem
from xpnn.bench.workloads import GPU_WORKLOADS, WORKLOADS
from xpnn_kernels.formulas import activations, arithmetic

REAL = np.dtype(np.float32)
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


MOVES = [
    lambda ops, a, b: ops.matmul(a, b),
    lambda ops, a, b: ops.matmul(a.T, b, b[:1]),
    lambda ops, a, b: ops.matmul(a, b.T),
    lambda ops, a, b: ops.map(activations.tanh, a),
    lambda ops, a, b: ops.map(activations.softmax, a),
    lambda ops, a, b: ops.map(arithmetic.add, a, b, out=[b]),
    lambda ops, a, b: ops.map(arithmetic.multiply, a, per_row=[b[:, 1:2]]),
    lambda ops, a, b: ops.map(arithmetic.add, a, ops.sum_columns(activations.tanh, b)),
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
    limits=st.sampled_from([{}, {"most_chained_weights": 0}, {"most_own_work": 0}]),
)
def test_any_program(gpu, program, limits):
    def record(ops):
        values = [ops.constant(normal(3, 3, seed=seed) / 3) for seed in range(3)]
        for move, first, second in program:
            values.append(move(ops, values[-first], values[-second]))
        return values[-2:]

    assert_as_reference(gpu, record, **limits)


@with_fixtures
@given(
    sizes=st.tuples(
        st.sampled_from([1, 2, 7, 35]), st.sampled_from([1, 3, 19]), st.sampled_from([1, 5, 18])
    ),
    transposed=st.tuples(st.booleans(), st.booleans()),
    limits=st.sampled_from([{}, {"most_chained_weights": 0}, {"most_own_work": 0}]),
)
def test_products_of_any_shape_and_order(gpu, sizes, transposed, limits):
    rows, depth, cols = sizes

    def operand(ops, height, width, flip):
        """With a gap after each row."""
        stored = ops.constant(normal(*((width, height + 2) if flip else (height, width + 2))))[
            :, 1:-1
        ]
        return stored.T if flip else stored

    def record(ops):
        a, b = operand(ops, rows, depth, transposed[0]), operand(ops, depth, cols, transposed[1])
        return [ops.matmul(a, b, ops.constant(normal(cols)))]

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


def test_a_formula_with_no_kernel_runs_on_cupy(gpu):
    def record(ops):
        x = ops.map(activations.tanh, ops.constant(normal(2, 3)))
        return [ops.map(activations.softmax, ops.map(lambda x: (np.sin(x), x + 1), x)[0])]

    assert_as_reference(gpu, record)


class Recorded(Exception):
    pass


def entries_of(workload):
    def stop(model, operations, compiled):
        raise Recorded(operations)

    no_vectors = mock.Mock(lanes=lambda _: 0)  # so that it records as it does for a GPU
    with (
        mock.patch("xpnn.runtime.step._plan", stop),
        mock.patch("xpnn.runtime.model.host", return_value=no_vectors),
        pytest.raises(Recorded) as caught,
    ):
        XpnnTrainer(make_problem(workload), "cpu").train(1)
    tuning = stages.tuning_for(REAL)
    return schedule(lower(drop_unused(*caught.value.args), tuning), REAL, tuning.threads)


@pytest.mark.parametrize("workload", (WORKLOADS | GPU_WORKLOADS).values(), ids=lambda one: one.name)
def test_the_launches_a_step_are_as_documented(workload):
    kinds = [type(entry).__name__ for entry in entries_of(replace(workload, steps_per_epoch=1))]
    row = f"| {workload.name} | {kinds.count('Launch')} | {kinds.count('Gemm')} |"
    assert row in (ROOT / "docs/gpu.md").read_text(encoding="utf-8").splitlines()
