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
from xpnn.bench.workloads import ACTIVATIONS, HALF_ZEROS, LEARNING_RATES, NO_ZEROS, Workload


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


def test_half_of_the_shapes_have_no_zeros_and_every_family_is_among_them():
    workloads = sweep.draw_workloads(24, seed=1)
    smooth = [one for one in workloads if one.inputs == NO_ZEROS]
    assert len(smooth) == 12
    assert {one.name.split()[1] for one in smooth} == set(sweep.FAMILIES)
    for workload in workloads:
        if not workload.has(layers.Embedding):
            zeros = (make_problem(replace(workload, steps_per_epoch=2)).x == 0).mean()
            assert zeros == pytest.approx(0 if workload in smooth else 0.5, abs=0.02)
    for workload in sweep.draw_workloads(200, seed=0):
        has_relu = layers.Activation("relu") in layers.leaves(workload.architecture.layers)
        assert not (has_relu and workload.inputs == NO_ZEROS)


def report(name, own_seconds, error=None, peers_error=None, inputs=NO_ZEROS):
    own = Result(Contender("xpnn", "", is_peer=False), [own_seconds], loss=1.0, error=error)
    slow = Result(Contender("peer 9.0", ""), [9.0], loss=1.0)
    fast = Result(Contender("peer 4.0", ""), [4.0], loss=1.0, error=peers_error)
    return summarise(make_problem(Workload(name, (2, 2), 1, inputs=inputs)), [own, slow, fast], 1.0)


def test_verdict_is_over_the_shapes_that_all_finished():
    reports = [report("a", 0.5), report("b", 8.0, inputs=HALF_ZEROS), report("c", 2.0)]
    reports += [report("d", 1.0, "no room"), report("e", 0.1, peers_error="died")]
    assert sweep.format_verdict(sweep.judge(reports)).splitlines() == [
        "Over 3 shapes: worst 0.50x (b), geometric mean 2.00x",
        "  with no zeros: 4.00x",
        "  with half zeros: 0.50x",
        "Not counted, for want of a contender: d, e",
    ]
    assert "8.00x 500,000.0 peer 4.0" in " ".join(sweep.format_shape(reports[0]).split())
    assert sweep.format_shape(reports[1]).endswith("half zeros")
    assert "xpnn failed: no room" in sweep.format_shape(reports[3])
    assert sweep.format_shape(reports[4]).split()[:2] == ["e", "-"]
    assert "No ratios" in sweep.format_verdict(sweep.judge(reports[3:]))


def test_torch_compile_races_unless_it_is_left_out(torch):
    line = ["--device", "cpu", "--sweep", "1"]
    assert "torch-compile" in [one.name for one in parse_arguments(line).contenders]
    options = parse_arguments([*line, "--without", "torch-compile"])
    assert "torch-compile" not in [one.name for one in options.contenders]
    assert options.not_asked_for == ["torch-compile"]


def test_a_sweep_from_the_command_line(capsys):
    seed = next(seed for seed in range(99) if sweep.draw_workloads(1, seed)[0].is_plain)
    line = f"--sweep 1 --seed {seed} --device cpu --contenders xpnn numpy --rounds 1 --json"
    assert main(line.split()) == 0
    document = json.loads(capsys.readouterr().out)
    own, peer = document["reports"][0]["results"]
    assert document["sweep"]["worst"] == pytest.approx(peer["step_seconds"] / own["step_seconds"])
