import json
import subprocess
import sys

import pytest

from xpnn.bench.__main__ import main
from xpnn.bench.arguments import parse_arguments


@pytest.fixture(autouse=True)
def no_data_variable(monkeypatch):
    monkeypatch.delenv("XPNN_DATA", raising=False)


def test_default_is_every_workload_on_the_data_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XPNN_DATA", str(tmp_path))
    options = parse_arguments(["--device", "cpu"])
    names = [workload.name for workload in options.workloads]
    dense = "online tabular default medium smooth wide"
    assert " ".join(names) == f"{dense} lenet transformer resnet lstm"
    assert options.data_folder == tmp_path


def test_shape_from_the_command_line():
    line = "--widths 7-9-1 --batch 3 --activation tanh --optimizer sgd --dtype float64"
    (workload,) = parse_arguments(line.split()).workloads
    assert (workload.widths, workload.batch_size, workload.dtype) == ((7, 9, 1), 3, "float64")
    assert (workload.activation, workload.loss, workload.optimizer) == ("tanh", "mse", "sgd")


def test_absent_peer_is_left_out_unless_asked_for(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optax", None)
    options = parse_arguments([])
    assert "jax" in options.not_installed
    assert "jax" not in [contender.name for contender in options.contenders]
    with pytest.raises(SystemExit):
        parse_arguments(["--contenders", "jax"])
    assert "jax needs: pip install" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--workloads huge", "tabular"),
        ("--contenders keras", "scikit-learn"),
        ("--widths 8", "two widths or more"),
        ("--widths 8-0-1", "positive whole number, not '0'"),
        ("--widths 8-x", "positive whole number, not 'x'"),
        ("--widths 8-1 --loss cross_entropy", "at least two outputs"),
        ("--widths 8-2 --workloads wide", "not allowed with"),
        ("--batch 4", "need --widths"),
        ("--seed 4", "needs --sweep"),
        ("--contenders numpy --without numpy", "leaves no contender"),
        ("--sweep 0", "positive whole number"),
        ("--workloads lenet --contenders numpy", "numpy cannot express lenet"),
        ("--precision bfloat16 --dtype float64", "needs float32"),
        ("--rounds 0", "positive whole number"),
        ("--data no-such-folder", "no-such-folder"),
    ],
)
def test_bad_arguments_are_explained(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(line.split())
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_bfloat16_is_measured_against_float32_peers(torch):
    line = "--device cpu --precision bfloat16 --contenders xpnn numpy torch"
    contenders = parse_arguments(line.split()).contenders
    assert [(one.name, one.is_peer, one.precision) for one in contenders] == [
        ("xpnn", False, None),
        ("numpy", True, "full"),
        ("torch", True, "full"),
        ("torch-bf16", False, None),
    ]


def test_damaged_data_is_an_error(tmp_path):
    (tmp_path / "california_housing.csv").write_text("not a table")
    with pytest.raises(SystemExit, match="not the California housing table"):
        main(["--workloads", "tabular", "--data", str(tmp_path)])


def test_table_names_the_data_and_the_contender(capsys):
    assert main(["--widths", "4-2", "--contenders", "numpy", "--rounds", "1"]) == 0
    output = capsys.readouterr().out
    assert "synthetic data" in output
    assert "1.00x" in output.splitlines()[-1]


def test_json_shows_the_same_loss_for_all():
    line = (
        "-m xpnn.bench --widths 5-8-3 --batch 4 --steps-per-epoch 10 --no-shuffle --rounds 2 "
        "--contenders xpnn numpy scikit-learn --json"
    )
    (report,) = json.loads(subprocess.check_output([sys.executable, *line.split()]))["reports"]
    losses = {row["contender"]: row["loss"] for row in report["results"]}
    assert list(losses) == ["xpnn", "numpy", "scikit-learn"]
    assert list(losses.values()) == pytest.approx([losses["numpy"]] * 3, rel=1e-4)
    assert losses["numpy"] < report["initial_loss"]
    assert all(len(row["round_step_seconds"]) == 2 for row in report["results"])
