"""Recurrent layers and masks, in model files and in ONNX."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.io.test_onnx import Exported
from tests.sequences.models import BY_STEP, MODELS, network, padded, sequences


@pytest.mark.parametrize("name", ["gru both ways", "lstm both ways"])
def test_a_saved_network_keeps_its_padding_and_both_directions(name, tmp_path):
    net, x = network(MODELS[name](), compiled=False), padded(sequences(), 9, 0.5)
    net.save(tmp_path / "net.safetensors")
    loaded = xpnn.load(tmp_path / "net.safetensors", device="cpu")
    assert repr(loaded) == repr(net)
    assert_array_equal(loaded.predict(x), net.predict(x))


@pytest.mark.parametrize("padding", [0, None])
@pytest.mark.parametrize("name", MODELS)
def test_onnx_runtime_gives_the_same(optional, name, padding, tmp_path):
    net = network(MODELS[name](), padding, compiled=False)
    is_traced = any(layer.is_traced for layer in net.layers)
    exported = Exported(optional, net, tmp_path / "net.onnx", (9,) if is_traced else (None,))
    for length, before in ((9, 0), (9 if is_traced else 12, 0.7)):
        x = padded(sequences(), length, before)
        if name != "own mean":
            x[-1] = 0
        counts = x > 0 if name in BY_STEP else np.s_[:]
        assert_allclose(exported(x)[counts], net.predict(x)[counts], atol=1e-5)
