"""The workloads' speed rests on patterns that a change above the backend could break unnoticed."""

from collections import Counter
from dataclasses import replace

import pytest

from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem
from xpnn.bench.workloads import WORKLOADS

KINDS = "FusedMatmul", "Matmul", "Map", "Copy"
# Of each of those, and then of all operations. A convolution's depend on the processor.
COUNTS = {
    "online": (11, 0, 2, 0, 15),
    "tabular": (10, 1, 1, 0, 14),
    "default": (6, 1, 2, 0, 11),
    "medium": (10, 1, 2, 0, 15),
    "wide": (10, 1, 2, 0, 15),
    "transformer": (12, 28, 50, 2, 110),
    "lstm": (2, 7, 10, 1, 26),
}


@pytest.mark.parametrize("name", COUNTS)
def test_a_workloads_step_has_the_operations_that_it_was_tuned_to(name, monkeypatch):
    monkeypatch.setattr("xpnn.backend.plan.widen", list)  # which depends on the processor
    trainer = XpnnTrainer(make_problem(replace(WORKLOADS[name], steps_per_epoch=1)), "cpu")
    trainer.train(1)
    (step,) = trainer.network._current_runner().cache.values()
    counts = Counter(type(operation).__name__ for operation in step.plan.operations)
    assert (*(counts[kind] for kind in KINDS), counts.total()) == COUNTS[name]
