"""Checkpoints and exports of a network that is on a GPU."""

import pytest
from numpy.testing import assert_array_equal

import xpnn
from tests.support import fit, mlp, regression
from tests.training.test_resume import Archive

X, Y = regression(12)


def test_a_checkpoint_from_the_card_goes_on_there_or_on_the_cpu(gpu, tmp_path):
    net, archive = mlp(4, 3, 2, dropout=0.2, device="cuda"), Archive(tmp_path, every_steps=4)
    losses = fit(net, X, Y, 2, 4, callbacks=[xpnn.EarlyStopping(), archive]).loss
    for device in ("cpu", "cuda"):
        twin = xpnn.load(archive.copies[0], device)
        assert (twin.device, twin.steps_done) == (device, 4)
        history = fit(twin, X, Y, 10, 4, until_epoch=2, callbacks=[xpnn.EarlyStopping()])
        assert history.loss == pytest.approx(losses, rel=1e-5)
    assert_array_equal(twin.predict(X), net.predict(X))


def test_the_export_is_the_same_from_either_device(gpu, optional, tmp_path):
    optional("onnx")
    for device in ("cpu", "cuda"):
        layers = [xpnn.BatchNorm(2), xpnn.LSTM(2, 3), xpnn.FCLayer(3, 1)]
        xpnn.Network(layers, device=device, seed=0).export_onnx(tmp_path / device)
    assert (tmp_path / "cpu").read_bytes() == (tmp_path / "cuda").read_bytes()
