"""Random programs against NumPy's values and PyTorch's first and second derivatives."""

import numpy as np
import pytest

from tests.tracing.programs import OPERATIONS, Program, assert_agrees

BY_REFERENCE, COMPILED = range(150), range(150, 162)


def test_the_programs_cover_every_operation(torch):
    assert {name for seed in BY_REFERENCE for name in Program(seed, torch).names} == {*OPERATIONS}


@pytest.mark.parametrize("seed", BY_REFERENCE)
def test_on_arrays(seed, torch):
    program = Program(seed, torch)
    for result, expected in zip(program.orders(program.x), program.expected(), strict=True):
        limit = 1e-9 * max(1, np.abs(expected).max())
        np.testing.assert_allclose(result, expected, 0, limit, err_msg=str(program.names))


@pytest.mark.parametrize("seed", BY_REFERENCE[:20])
def test_in_a_network_by_reference(seed, torch):
    assert_agrees(Program(seed, torch), compiled=False)


@pytest.mark.parametrize("seed", COMPILED)
def test_compiled(seed, torch):
    assert_agrees(Program(seed, torch))
