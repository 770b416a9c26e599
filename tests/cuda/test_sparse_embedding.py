"""`Embedding(sparse=True)`, against the CPU's reference."""

import numpy as np
import pytest

import xpnn
from tests.cuda.networks import Case, assert_trains_as_on_the_cpu
from tests.cuda.test_compilation import assert_sound
from xpnn_kernels.cuda.kernel import Call, Job, Pointer, launch_of

TOKENS = np.array([[0, 7], [7, 7], [3, 0], [5, 3]])


@pytest.mark.parametrize(("count", "compiled"), [(20, True), (8, True), (20, False)])
def test_steps_are_the_cpus(gpu, count, compiled):
    def layers():
        return [xpnn.Embedding(count, 3, sparse=True)]

    case = Case(layers, TOKENS, (2, 3), optimizer=xpnn.AdamW(0.1, 0.5))
    assert_trains_as_on_the_cpu(case, batch_size=2, compiled=compiled, predicts=False)


def test_the_routines_assemble(optional):
    for name in ("cupy", "numba_cuda", "greenlet"):
        optional(name)
    real = np.dtype(np.float32)
    first, second, third = ((Pointer(real, number), 1, 1) for number in range(3))
    keys = Pointer(np.dtype(np.int64), 3), 1, 1
    calls = [
        Call("table_rows.distinct", 1, 0, (1, 1, first, keys, second, third)),
        Call("table_rows.store_rows", 1, 0, (first, second, third)),
    ]
    assert_sound(launch_of([Job((1, 1), (1, 1), calls)], real, 512).kernel, "float32")
