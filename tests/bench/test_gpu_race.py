"""The parts of the GPU's race that need no GPU."""

import pytest

from xpnn.bench import arguments, crossover
from xpnn.bench.contenders import Contender, all_contenders
from xpnn.bench.crossover import Rung, first_lasting_win, format_crossover
from xpnn.bench.problem import make_problem
from xpnn.bench.race import Result
from xpnn.bench.report import format_report, summarise
from xpnn.bench.workloads import Workload


def rungs(*gpu_seconds):
    return [
        Rung(Workload(f"width {width}", (64, width, 10), 8), 1.0, seconds)
        for width, seconds in enumerate(gpu_seconds, 1)
    ]


def test_a_win_counts_only_if_it_lasts():
    ladder = rungs(0.5, 2.0, 0.8, 0.1)
    assert first_lasting_win(ladder) is ladder[2]
    assert "wins from width 3 at batch 8" in format_crossover(ladder)
    assert "does not win" in format_crossover(rungs(0.5, None))


def test_climb_times_both_at_each_size(monkeypatch):
    monkeypatch.setattr(crossover, "SIZES", ((2, 400),))
    numpy = Contender("numpy", "xpnn.bench.contenders.plain_numpy")
    like = Workload("like", (1, 1), 1, dtype="float64")
    (rung,) = crossover.climb(numpy, Contender("absent", "no_such_module"), like, rounds=1)
    assert (rung.workload.widths, rung.workload.dtype) == ((64, 2, 2, 10), "float64")
    assert rung.cpu_seconds > 0
    assert rung.gpu_seconds is None


def test_on_a_gpu_its_peers_race_and_the_large_batch_is_added(monkeypatch):
    monkeypatch.delenv("XPNN_DATA", raising=False)
    monkeypatch.setattr(arguments, "resolve_device", lambda name: "cuda")
    options = arguments.parse_arguments([])
    assert options.crossover
    assert (options.workloads[-1].widths, options.workloads[-1].batch_size) == (
        (64, 128, 128, 128, 16),
        65_536,
    )
    assert [f"{one.name} {one.device}" for one in all_contenders("cuda")] == [
        "xpnn cpu",
        *(f"{name} cuda" for name in ("xpnn", "torch", "torch-compile", "torch-graph", "jax")),
    ]
    assert not arguments.parse_arguments(["--workloads", "wide"]).crossover


@pytest.mark.parametrize("line", ["--crossover", "--precision tf32", "--contenders torch-graph"])
def test_gpu_options_are_refused_on_the_cpu(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        arguments.parse_arguments(["--device", "cpu", *line.split()])
    assert "GPU" in capsys.readouterr().err.splitlines()[-1]


def test_a_gpu_is_not_measured_against_the_processors_peak():
    problem = make_problem(Workload("small", (10, 5), batch_size=5))
    result = Result(Contender("xpnn", "", device="cuda", is_peer=False), [1e-6], loss=0.5)
    report = summarise(problem, [result], peak_flops=1e9)
    assert report.results[0].share_of_peak is None
    assert format_report(report).split()[-3:] == ["-", "-", "0.5000"]
