"""The training scripts in examples/."""

import math
import re
import runpy
import sys

import pytest

from tests.support import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request, data_folder, monkeypatch, capsys):
    """Returns what the script printed."""
    if request.param == "cuda":
        request.getfixturevalue("real_gpu")
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name, *options):
        line = [
            name,
            "--device",
            request.param,
            "--data",
            data_folder,
            "--batch-size",
            16,
            *options,
        ]
        monkeypatch.setattr(sys, "argv", list(map(str, line)))
        runpy.run_path(str(EXAMPLES / f"train_{name}.py"), run_name="__main__")
        printed = capsys.readouterr().out
        assert f"Training on {request.param}" in printed
        return printed

    return run


def loss_in(printed):
    return float(re.findall(r"test loss: (\S+)", printed)[0])


@pytest.mark.parametrize(("name", "classes"), [("cnn", 10), ("transformer", 65)])
def test_it_does_better_than_chance(run, name, classes):
    assert loss_in(run(name, "--rows", 96, "--epochs", 2)) < 0.95 * math.log(classes)


def test_a_resumed_run_ends_as_an_unbroken_one(run, tmp_path):
    saving = "mlp", "--rows", 160, "--checkpoint", tmp_path / "net.safetensors"
    with pytest.raises(SystemExit):
        run(*saving, "--resume")
    halfway = run(*saving, "--epochs", 1)
    with pytest.raises(SystemExit):  # rather than overwrite it
        run(*saving, "--epochs", 2)
    resumed = run(*saving, "--epochs", 2, "--resume")
    assert "from epoch 2" in resumed
    assert loss_in(resumed) == loss_in(run("mlp", "--rows", 160, "--epochs", 2)) < loss_in(halfway)
