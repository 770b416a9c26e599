"""Each example runs at its small size, prints the right result and saves its picture."""

import re
import runpy
import sys

import pytest

from tests.support import ROOT

EXAMPLES = ROOT / "examples"

# For each script, the least and the most that a printed "name: number" may be.
RESULTS = {
    "fashion_resnet": {"test accuracy": (0.75, 1)},
    "skip_connections": {
        "first layer's gradient over the last's, without skips": (0, 1e-6),
        "first layer's gradient over the last's, with skips": (0.1, 100),
    },
    "shakespeare": {"held-out nats a character": (1.5, 2.75)},
    "which_play": {
        "share of the commonest play": (0.12, 0.15),
        "test accuracy": (0.45, 1),
        "largest change from more padding": (0, 1e-5),
    },
    "hebbian_components": {
        "length of the weights under hebb": (3, 1e3),
        "length of the weights under oja": (0.98, 1.02),
        "least cosine between Sanger's and PCA's components": (0.99, 1),
    },
    "house_prices": {
        "line slope": (0.4193384939, 0.4193384939),
        "line intercept": (0.4445972917, 0.4445972917),
        "relu test R2": (0.72, 1),
        "swish test R2": (0.72, 1),
    },
    "mnist": {"test accuracy": (0.94, 1)},
    "self_organizing_map": {
        "topographic error": (0, 0.1),
        "test accuracy of each unit's commonest digit": (0.9, 1),
    },
    "universal_approximation": {
        "RMS error at width 64": (0, 0.03),
        "measured exponent": (-3, -0.5),
    },
    "xor": {
        "perceptron accuracy on AND": (1, 1),
        "perceptron accuracy on OR": (1, 1),
        "perceptron accuracy on XOR": (0, 0.75),
        **{f"{name} accuracy on XOR": (1, 1) for name in ("tanh", "relu", "swish", "sigmoid")},
    },
    "vae": {"nats a test digit, at most": (15, 21.5), "nats with independent pixels": (24, 25)},
    "physics_informed": {"largest error": (0, 0.04)},
    "siren": {"PSNR of SIREN, in dB": (32, 60), "PSNR of ReLU, in dB": (18, 26)},
    "dqn": {"steps upright at random": (10, 40), "steps upright as learnt": (100, 200)},
    "gan": {
        "share within 0.3 of the ring": (0.9, 1),
        "share in the emptiest eighth of it": (0.08, 0.125),
    },
    "two_towers": {"share of users offered a new item from their best tenth": (0.9, 1)},
    "graph_network": {"accuracy without links": (0.25, 0.6), "accuracy with links": (0.95, 1)},
    "fine_tuning": {
        "largest difference from PyTorch's logits": (0, 1e-4),
        "test accuracy after a new head": (0.7, 0.92),
        "first layer's change after a new head": (0, 0),
        "test accuracy after fine-tuning": (0.94, 1),
        "first layer's change after fine-tuning": (0.01, 0.3),
    },
    "unet": {
        "intersection over union, by brightness": (0.4, 0.6),
        "intersection over union, by the U-Net": (0.85, 1),
    },
    "saliency": {"test accuracy": (0.92, 1), "share of the saliency on the digit": (0.7, 1)},
}
NEED_DATA = {"fashion_resnet", "house_prices", "mnist", "shakespeare", "which_play"}
# The training scripts take other flags, and are tested with the GPU's code.
SCRIPTS = {path.stem for path in EXAMPLES.glob("*.py") if not path.match("train_*")} - {"common"}


@pytest.mark.parametrize("name", sorted(SCRIPTS))
def test_example(name, request, optional, tmp_path, monkeypatch, capsys):
    image = optional("matplotlib.image")
    if name in NEED_DATA:
        request.getfixturevalue("data_folder")
    if name == "fine_tuning":
        optional("torch")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", [name, "--small", "--out", str(tmp_path / "pictures")])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")

    printed = dict(re.findall(r"^(.+): (\S+)$", capsys.readouterr().out, re.MULTILINE))
    for result, (least, most) in RESULTS[name].items():
        assert least <= float(printed[result]) <= most, result
    assert image.imread(tmp_path / "pictures" / f"{name}.png").std() > 0.02
