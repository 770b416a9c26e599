import pytest

from xpnn.bench.contenders import Contender
from xpnn.bench.problem import make_problem
from xpnn.bench.race import Result
from xpnn.bench.report import format_report, summarise
from xpnn.bench.workloads import Workload

# 2 products x 2 operations x 5 rows x 50 weights = 1,000 operations a step.
PROBLEM = make_problem(Workload("small", (10, 5), batch_size=5))
OWN = Result(Contender("xpnn", "", is_peer=False), [1e-6, 2e-6, 6e-6], loss=0.5, variant="fit")
FAST = Result(Contender("fast", ""), [5e-6] * 3, loss=0.25, notes=["rounds differently"])
SLOW = Result(Contender("slow", ""), [1e-6, 10e-6, 10e-6], loss=float("nan"))
BROKEN = Result(Contender("broken", ""), [1e-9], error="MemoryError: no room")


def test_figures_come_from_medians_of_the_peers_that_finished():
    report = summarise(PROBLEM, [OWN, SLOW, FAST, BROKEN], peak_flops=1e9)
    own, slow, fast, broken = report.results
    assert report.fastest_peer == "fast"
    assert (own.step_seconds, own.spread, own.share_of_peak) == pytest.approx((2e-6, 2.5, 0.5))
    assert [row.ratio_to_fastest_peer for row in (own, slow, fast)] == pytest.approx([2.5, 0.5, 1])
    assert (broken.step_seconds, broken.ratio_to_fastest_peer) == (None, None)
    assert (slow.loss, slow.notes) == (None, ["diverged"])


def test_table_shows_figures_notes_and_failures():
    text = format_report(summarise(PROBLEM, [OWN, FAST, BROKEN], peak_flops=1e9))
    lines = [" ".join(line.split()) for line in text.splitlines()]
    assert "synthetic data" in lines[1]
    assert "xpnn (cpu) 2.0 250% 2.50x 50.0% 0.5000 fit" in lines
    assert "broken (cpu) failed: MemoryError: no room" in lines
    assert "* fast: rounds differently" in lines


def test_without_peers_there_is_no_ratio():
    text = format_report(summarise(PROBLEM, [OWN], peak_flops=1e9))
    assert text.splitlines()[-1].split()[4] == "-"
