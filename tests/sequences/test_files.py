"""Recurrent layers and masks, in model files and in ONNX."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xpnn
from tests.io.test_onnx import Exported
from tests.sequences.models import BY_STEP, CAUSAL, MODELS, network, padded, sequences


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


@pytest.mark.parametrize(("padding", "dtype"), [(None, "float32"), (0, "float32"), (0, "float64")])
@pytest.mark.parametrize("name", CAUSAL)
def test_onnx_runtime_goes_on_from_a_state(optional, name, padding, dtype, tmp_path):
    net = network(CAUSAL[name](), padding, compiled=False, dtype=dtype)
    net.export_onnx(tmp_path / "net.onnx", (3,) if name == "traced" else None, with_state=True)
    session = optional("onnxruntime").InferenceSession(tmp_path / "net.onnx")
    ports, x = session.get_inputs(), padded(sequences([9, 7, 2]), 9, 0.4)
    sizes = {"batch": len(x), "past": 0}
    state = [np.zeros([sizes.get(size, size) for size in port.shape], dtype) for port in ports[1:]]
    outputs = []
    for part in np.split(x, 3, axis=1):
        given = {port.name: value for port, value in zip(ports, [part, *state], strict=True)}
        output, *state = session.run(None, given)
        outputs.append(output)
    assert_allclose(np.concatenate(outputs, axis=1)[x > 0], net.predict(x)[x > 0], atol=1e-5)


@pytest.mark.parametrize("name", ["lstm both ways", "attention", "valid convolution", "own mean"])
def test_what_cannot_go_on_is_not_exported_with_a_state(optional, name, tmp_path):
    optional("onnx")
    with pytest.raises(ValueError, match="state"):
        network(MODELS[name](), None).export_onnx(tmp_path / "net.onnx", (5,), with_state=True)
