import json
from dataclasses import replace

import pytest

from xpnn.bench import layers, sweep
from xpnn.bench.__main__ import main
from xpnn.bench.arguments import parse_arguments
from xpnn.bench.contenders import Contender
from xpnn.bench.contenders.xpnn_fit import XpnnTrainer
from xpnn.bench.problem import make_problem
from xpnn.bench.race import Result
from xpnn.bench.report import summarise
from xpnn.bench.workloads import ACTIVATIONS, LEARNING_RATES, Workload


def test_the_seed_decides_the_shapes():
    assert sweep.draw_workloads(24, seed=1)[:9] == sweep.draw_workloads(9, seed=1)
    assert not set(sweep.draw_workloads(9, seed=1)) & set(sweep.draw_workloads(9, seed=2))


def test_the_shapes_are_varied_and_all_make_sense():
    workloads = sweep.draw_workloads(400, seed=0)
    every = {one for workload in workloads for one in layers.leaves(workload.architecture.layers)}

    def values(kind, field):
        return {getattr(layer, field) for layer in every if isinstance(layer, kind)}

    assert values(layers.Activation, "name") == set(ACTIVATIONS)
    assert values(layers.Conv, "kernel") == set(range(1, 8))
    assert values(layers.Attention, "heads") == set(range(1, 9))
    assert len(values(layers.Lstm, "size")) > 20
    assert {workload.optimizer for workload in workloads} == set(LEARNING_RATES)
    assert {1, 2, 3} < {workload.batch_size for workload in workloads}
    assert min(values(layers.Dense, "inputs")) > 0


def test_xpnn_builds_each_family_with_the_described_outputs():
    for workload in sweep.draw_workloads(len(sweep.FAMILIES), seed=0):
        problem = make_problem(replace(workload, batch_size=2, steps_per_epoch=1))
        output = XpnnTrainer(problem, "cpu", compiled=False).network.predict(problem.x)
        network = workload.architecture
        assert output.shape[1:] == layers.trace(network.layers, network.sample_shape)[0]


def report(name, own_seconds, error=None):
    own = Result(Contender("xpnn", "", is_peer=False), [own_seconds], loss=1.0, error=error)
    peers = [Result(Contender(f"peer {time}", ""), [time], loss=1.0) for time in (9.0, 4.0)]
    return summarise(make_problem(Workload(name, (2, 2), 1)), [own, *peers], 1.0)


def test_verdict_is_the_worst_ratio_and_the_geometric_mean():
    reports = [report("a", 0.5), report("b", 8.0), report("c", 2.0), report("d", 1.0, "no room")]
    text = sweep.format_verdict(sweep.judge(reports))
    assert text == "Over 3 shapes: worst 0.50x (b), geometric mean 2.00x"
    assert "8.00x 500,000.0 peer 4.0" in " ".join(sweep.format_shape(reports[0]).split())
    assert "xpnn failed: no room" in sweep.format_shape(reports[3])
    assert "No ratios" in sweep.format_verdict(sweep.judge(reports[3:]))


def test_compiling_is_opt_in(torch):
    def names(line):
        return [one.name for one in parse_arguments(f"--device cpu {line}".split()).contenders]

    assert parse_arguments(["--sweep", "1"]).not_asked_for == ["torch-compile"]
    assert "torch-compile" not in names("--sweep 1")
    assert "torch-compile" in names("--sweep 1 --compile")


def test_a_sweep_from_the_command_line(capsys):
    seed = next(seed for seed in range(99) if sweep.draw_workloads(1, seed)[0].is_plain)
    line = f"--sweep 1 --seed {seed} --device cpu --contenders xpnn numpy --rounds 1 --json"
    assert main(line.split()) == 0
    document = json.loads(capsys.readouterr().out)
    own, peer = document["reports"][0]["results"]
    assert document["sweep"]["worst"] == pytest.approx(peer["step_seconds"] / own["step_seconds"])
