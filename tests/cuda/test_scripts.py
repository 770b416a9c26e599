"""The training scripts in examples/, and .ci/gpu."""

import math
import re
import runpy
import sys

import pytest

from tests.support import ROOT
from xpnn.backend.cuda.cards import FALLBACK
from xpnn.bench import arguments
from xpnn.bench.contenders import Contender
from xpnn.bench.workloads import GPU_WORKLOADS, WORKLOADS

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


@pytest.mark.skipif(sys.platform != "linux", reason="the script is for Linux")
def test_the_benchmark_takes_every_line_that_the_gpu_script_gives_it(monkeypatch):
    """Its rehearsal has smaller lines."""
    monkeypatch.delenv("XPNN_DATA", raising=False)
    monkeypatch.setattr(arguments, "resolve_device", str)
    monkeypatch.setattr(Contender, "missing_packages", lambda self: [])
    script = runpy.run_path(str(ROOT / ".ci/gpu"))
    lines = [line for stage in script["real_stages"]().values() for line in stage.commands]
    words = [line.partition("xpnn.bench")[2].split() for line in lines + script["real_warm_ups"]()]
    raced = [arguments.parse_arguments(line).workloads for line in words if line]
    assert {one.name for one in max(raced, key=len)} == set(WORKLOADS | GPU_WORKLOADS)
    assert script["FALLBACK"] == FALLBACK
