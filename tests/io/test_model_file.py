"""A saved network comes back whole."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file

import xpnn
from tests.io.networks import KINDS, LABELS, dense, trained
from tests.support import assert_same_weights, both_dtypes, fit, mlp, regression, weights_of
from xpnn import SGD, Adam, AdamW, CosineDecay, FCLayer, Network, OneCycle, RMSprop, StepDecay
from xpnn.layers.tree import walk

X, Y = regression()
FIXTURE = Path(__file__).with_name("version_1.safetensors")
PREDICTED = [[-1.9225462432864977, -0.9108704240217325, 0.5347200212059243]]
LOSSES = [1.569732305316809, 1.3572680831669874, 1.3050677789176583, 1.2976836191225176]
BUILT_IN_LAYERS = {
    kind
    for name in set(xpnn.__all__) - set(xpnn._LAZY)
    if isinstance(kind := getattr(xpnn, name), type) and issubclass(kind, xpnn.BaseLayer)
} - {xpnn.BaseLayer}
SINCE_VERSION_1 = {xpnn.Rescale, xpnn.HoldOutputs, xpnn.GRU}
SINCE_VERSION_1 |= {xpnn.Conv1D, xpnn.Upsample2D, xpnn.RandomCrop, xpnn.RandomFlip}


def reloaded(net, folder, **options):
    net.save(folder / "net")
    return xpnn.load(folder / "net", device="cpu", **options)


def test_the_test_networks_have_every_layer():
    assert {type(la) for kind in KINDS for la in walk(kind()[0])} == BUILT_IN_LAYERS


@both_dtypes
@pytest.mark.parametrize("kind", KINDS)
def test_every_layer_predicts_and_trains_on_to_the_same_bits(kind, dtype, tmp_path):
    net, x = trained(kind, dtype)
    twin = reloaded(net, tmp_path)
    assert (repr(twin), twin.dtype, twin.epochs_done) == (repr(net), net.dtype, 2)
    assert_array_equal(twin.predict(x), net.predict(x), strict=True)
    assert fit(twin, x, LABELS, 2, 8).loss == fit(net, x, LABELS, 2, 8).loss
    assert_same_weights(twin, net)


@pytest.mark.parametrize(
    "optimizer",
    [
        SGD(0.1),
        SGD(StepDecay(0.1, 5, 0.5), 0.9, nesterov=True, clip_norm=0.5),
        Adam(OneCycle(0.1, 30), betas=(0.8, 0.9), l2=0.1),
        AdamW(CosineDecay(0.1, 30, warmup=3), 0.1),
        RMSprop(np.float32(0.01), 0.9),
    ],
    ids=repr,
)
def test_every_optimizer_and_schedule_goes_on(optimizer, tmp_path):
    net = mlp(dropout=0.2, seed=None)
    fit(net, X, Y, optimizer=SGD(0.01, 0.5))  # so that the optimizer starts later than the clock
    fit(net, X, Y, optimizer=optimizer)
    twin = reloaded(net, tmp_path)
    assert twin.optimizer == optimizer
    for each in (net, twin):
        fit(each, X, Y, validation=0.2)
    assert_same_weights(twin, net)


def test_shared_layers_stay_shared(tmp_path):
    layers = reloaded(trained(dense)[0], tmp_path).layers
    assert layers[3].layers[0] is layers[4].layers[0]
    assert "layers.4.layers.0.weights" not in load_file(tmp_path / "net")


def test_networks_that_are_empty_untrained_or_changed_since_training(tmp_path):
    assert reloaded(Network(), tmp_path).layers == []
    net = mlp()
    for _ in range(2):
        twin = reloaded(net, tmp_path)
        assert fit(twin, X, Y).loss == fit(net, X, Y).loss
        net.layers.append(FCLayer(2, 2))


def test_the_file_is_plain_safetensors_and_the_same_each_time(tmp_path):
    net = mlp()
    fit(net, X, Y)
    reloaded(net, tmp_path).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "net").read_bytes()
    with safe_open(tmp_path / "net", "numpy") as file:
        assert_array_equal(file.get_tensor("layers.2.weights"), net.layers[2].weights, strict=True)
        description = json.loads(file.metadata()["xpnn"])
    assert description["version"] == 2
    assert description["layers"][0]["arguments"] == {"in_size": 4, "out_size": 7}


def test_the_training_state_can_be_left_out(tmp_path):
    net = mlp()
    fit(net, X, Y, optimizer=Adam(lambda step: 0.01))
    net.save(tmp_path / "net", training_state=False)
    assert sum(a.size for a in load_file(tmp_path / "net").values()) == weights_of(net).size
    twin = xpnn.load(tmp_path / "net")
    assert_same_weights(twin, net)
    assert (twin.epochs_done, twin.optimizer) == (0, Adam())


def test_a_loaded_network_does_not_depend_on_its_file(tmp_path):
    net = mlp()
    twin = reloaded(net, tmp_path)
    (tmp_path / "net").write_bytes(b"")
    assert_same_weights(twin, net)


def test_a_version_1_file_still_loads_and_trains_on():
    """Never write this file or these numbers again: users hold files like it."""
    net = xpnn.load(FIXTURE, device="cpu")
    assert {type(layer) for layer in walk(net.layers)} == BUILT_IN_LAYERS - SINCE_VERSION_1
    assert (net.epochs_done, net.steps_done) == (2, 7)
    assert net.optimizer == AdamW(CosineDecay(0.01, 20, warmup=2), 0.1, clip_norm=1.0)
    x = np.arange(24 * 12).reshape(24, 3, 4) ** 2 // 5 % 7
    assert_allclose(net.predict(x[:1]), PREDICTED, rtol=1e-9)
    stopper = xpnn.EarlyStopping(9)
    history = fit(net, x, LABELS, 10, 8, until_epoch=4, callbacks=[stopper])
    assert_allclose(history.loss, LOSSES, rtol=1e-9)


def test_first_answer_with_no_kernels_compiles_nothing(tmp_path, monkeypatch):
    net = mlp()
    net.save(tmp_path / "net")
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    code = """if True:
        import sys, xpnn
        print(xpnn.load(sys.argv[1], device="cpu").predict([[1, 2, 3, 4]]).tolist())
        assert not {"numba", "sklearn", "scipy", "onnx"} & set(sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "net"])
    assert_allclose(json.loads(output), net.predict([[1, 2, 3, 4]]), rtol=1e-5)
