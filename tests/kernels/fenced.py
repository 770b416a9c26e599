"""Runs an operation's kernel and its reference form on the same fenced tensors of any rank."""

import numpy as np
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from tests.support import Rig, assert_close

PARTS = (1, 2, 3, 5)
sizes = st.sampled_from([1, 2, 3, 7, 16, 17, 33]) | st.integers(1, 70)
few = st.integers(1, 6)


class Stage:
    """Inputs are small whole numbers, so that sums are exact in any order."""

    def __init__(self, dtype):
        self.rig, self.results = Rig(dtype), []
        self.ops, self._random = self.rig.ops, np.random.default_rng(0)

    def given(self, values):
        return self.rig.input(np.reshape(values, (1, -1))).reshape(*np.shape(values))

    def numbers(self, *shape):
        return self._random.integers(-3, 4, shape).astype(float)

    def input(self, *shape):
        return self.given(self.numbers(*shape))

    def output(self, *shape):
        """Starts as NaN, which must stay wherever the reference leaves it."""
        tensor, array = self.rig.output((1, int(np.prod(shape))))
        self.results.append(array)
        return tensor.reshape(*shape)


def check_kernel(dtype, record, roundings=0):
    """`record(stage)` emits the operations."""

    def run(parts, compiled):
        record(stage := Stage(dtype))
        stage.rig.run(parts, compiled)
        return stage.results

    expected = run(1, compiled=False)
    assert not any(np.isnan(array).all() for array in expected)
    for parts in PARTS:
        for actual, wanted in zip(run(parts, compiled=True), expected, strict=True):
            if roundings:
                assert_close(actual, wanted, dtype, roundings)
            else:
                assert_array_equal(actual, wanted, f"in {parts} parts")
