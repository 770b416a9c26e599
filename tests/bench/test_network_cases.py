from dataclasses import replace

import numpy as np
import pytest

from xpnn.bench.interfaces import network_cases
from xpnn.bench.interfaces.network_cases import CASES

# Each library meets each kind of case. Every variant's arithmetic is checked with the contenders.
CHECKED = {
    "evaluate-small": ("numpy", "torch", "jax"),
    "evaluate-large": ("numpy", "torch"),
    "custom-small": ("torch", "jax"),
    "custom-large": ("torch",),
}


def scores(case, folder, rival=None):
    """Before and after a call."""
    workload = replace(case.prepare.keywords["workload"], shuffle=False, epochs_per_round=2)
    workload = replace(workload, steps_per_epoch=min(workload.steps_per_epoch, 10))
    job = case.prepare(bool(rival), folder, workload=workload, **(rival.options if rival else {}))
    before = job.score()
    job.call()
    return before, job.score()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_all_sides_reach_the_same_loss(case, optional, elsewhere, data_folder):
    folder = data_folder if case.name == "train-digits" else None
    before, after = scores(case, folder)
    assert case.name.startswith("evaluate") or after < 0.995 * before
    rivals = {rival.name: rival for rival in case.rivals}
    assert rivals["jax-1-thread"].environment == {"PJRT_NPROC": "1"}
    for name in CHECKED.get(case.name, ["numpy"]):
        optional(name)
        assert elsewhere(scores, case, folder, rivals[name]) == pytest.approx((before, after), 1e-3)


def test_xor_is_xor_and_one_call_for_a_peer():
    problem = network_cases._as_one_epoch(network_cases._textbook_problem(network_cases._XOR, None))
    assert (problem.workload.steps_per_epoch, problem.workload.epochs_per_round) == (8000, 1)
    assert len(np.unique(problem.x[:4], axis=0)) == 4
    assert np.array_equal(problem.y[:, 0], np.logical_xor(*problem.x.T))
