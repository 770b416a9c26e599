from dataclasses import replace

import pytest

from xpnn.bench.interfaces.network_cases import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_both_sides_reach_the_same_loss(case, optional):
    if case.peer == "jax":  # whose settings and threads would outlast the test
        case = replace(case, peer="numpy")
    optional(case.peer)
    workload = replace(case.prepare.keywords["workload"], shuffle=False, epochs_per_round=2)
    workload = replace(workload, steps_per_epoch=min(workload.steps_per_epoch, 10))
    jobs = [case.prepare(side, None, workload=workload, peer=case.peer) for side in (False, True)]
    before = jobs[0].score()
    for job in jobs:
        job.call()
    assert jobs[0].score() == pytest.approx(jobs[1].score(), 1e-3)
    assert case.name.startswith("evaluate") or jobs[0].score() < 0.995 * before
