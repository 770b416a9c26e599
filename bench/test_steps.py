"""Whole training steps on the benchmark's workloads, compiled against the reference operations.

Each timing is one `fit` of an epoch; `extra_info` has its number of steps.
"""

import os
from pathlib import Path

import pytest

from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem, training_loss
from xpnn.bench.workloads import WORKLOADS
from xpnn.datasets import DATA_VARIABLE


@pytest.fixture(scope="module", params=WORKLOADS)
def problem(request):
    folder = os.environ.get(DATA_VARIABLE)
    return make_problem(WORKLOADS[request.param], Path(folder) if folder else None)


@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "reference"])
def test_epoch(benchmark, problem, compiled):
    trainer = XpnnTrainer(problem, "cpu", compiled=compiled)
    benchmark.group = problem.workload.name
    benchmark.extra_info.update(steps=problem.workload.steps_per_epoch, data=problem.data_name)

    benchmark.pedantic(trainer.train, args=(1,), rounds=7, warmup_rounds=1)

    initial_loss = training_loss(problem, problem.initial_parameters)
    assert training_loss(problem, trainer.parameters()) < initial_loss
