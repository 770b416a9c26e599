"""Formulas on many narrow rows, against their reference forms."""

import pytest

from tests.kernels.fenced import Stage, check_kernel
from tests.support import both_dtypes
from xpnn_kernels.formulas import arithmetic


def shifted_and_scaled(x, shift, gain, factor):
    return (x - shift) * gain, factor * x


def record(stage, rows, cols, by_row=False):
    ops, x = stage.ops, stage.input(rows, cols)
    shift, factor = stage.input(1, cols), stage.input(rows if by_row else 1, 1)
    outputs = [stage.output(rows, cols) for _ in range(2)]
    ops.map(shifted_and_scaled, x, shift, shift, per_row=[factor], out=outputs)
    for total in ops.sum_columns(shifted_and_scaled, x, shift, outputs[1], per_row=[factor]):
        ops.map(arithmetic.copy, total, out=[stage.output(1, cols)])


@both_dtypes
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(
    "shape", [(1024, 1), (1215, 3), (2916, 5), (1031, 6), (1680, 16), (1200, 25)], ids=str
)
def test_the_results_are_the_references(dtype, shape, by_row):
    check_kernel(dtype, lambda stage: record(stage, *shape, by_row))


@pytest.mark.parametrize(
    ("shape", "widens"), [((2048, 1), True), ((64, 1), False), ((2048, 640), False)]
)
def test_only_many_narrow_rows_are_joined(shape, widens):
    record(stage := Stage("float32"), *shape)
    widths = {op.shape[1] for op in stage.rig.prepared().operations if hasattr(op, "formula")}
    assert (widths != {shape[1]}) == widens
