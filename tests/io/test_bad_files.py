"""A file that is not right is refused, with the reason."""

import contextlib
import json
import pickle
import tracemalloc
from zlib import crc32

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import xpnn
from tests.io.test_model_file import FIXTURE
from tests.support import fit, mlp, regression
from xpnn import Dropout, FCLayer, ModelFileError, Network, Residual
from xpnn.io.container import DTYPES

DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@pytest.fixture
def path(tmp_path):
    net = mlp()
    net.layers += [xpnn.LayerNorm(2)]
    fit(net, *regression())
    net.save(tmp_path / "net")
    return tmp_path / "net"


def parts(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["xpnn"]), load_file(path)


def rewrite(path, description, tensors):
    """With checksums that hold, as the docs define them."""
    if "checksums" in description:
        headings = {
            n: f"{DTYPE_NAMES[a.dtype]}{list(a.shape)}".encode() for n, a in tensors.items()
        }
        description["checksums"] = [
            crc32(headings[n] + tensors[n].tobytes()) for n in sorted(tensors)
        ]
    text = json.dumps(description)
    save_file(tensors, path, {"xpnn": text, "xpnn_checksum": f"{crc32(text.encode()):08x}"})


def refused(path, reason):
    with pytest.raises(ModelFileError, match=f"{path.name}': .*{reason}"):
        xpnn.load(path)


def test_a_file_cut_anywhere_is_truncated(path):
    content = path.read_bytes()
    for length in (*range(12), *range(12, len(content), 97), len(content) - 1):
        path.write_bytes(content[:length])
        refused(path, "truncated")


def test_every_flipped_bit_is_refused(tmp_path):
    net = Network([FCLayer(2, 1), Dropout(0.5)], "mse", seed=0)
    fit(net, [[1, 2]], [3], optimizer=xpnn.SGD(0.1, 0.9))
    net.save(path := tmp_path / "net")
    with path.open("r+b", buffering=0) as file:
        for place, byte in enumerate(path.read_bytes()):
            for changed in (*(byte ^ 1 << bit for bit in range(8)), byte):
                file.seek(place)
                file.write(bytes([changed]))
                if changed != byte:
                    with pytest.raises(ModelFileError):
                        xpnn.load(path)
    assert xpnn.load(path).predict([[1, 2]]) == net.predict([[1, 2]])


def test_a_file_that_another_program_rewrote_unchanged_still_loads(path):
    before = xpnn.load(path).layers[0].weights
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    save_file(load_file(path), path.with_name("again"), metadata)
    assert (xpnn.load(path.with_name("again")).layers[0].weights == before).all()


def test_foreign_files(path):
    for content in (pickle.dumps(mlp()), b"PK\x03\x04" + bytes(99), b'{"a":[1,{"b":2}]}'):
        path.write_bytes(content)
        refused(path, "not an xpnn model file")
    for metadata in (None, {"format": "pt"}):
        save_file({"weight": np.ones(3)}, path, metadata)
        refused(path, "not an xpnn model file, but another program's")


def test_a_newer_file(path):
    rewrite(path, {"version": 3}, {})
    refused(path, "version 3, from a newer xpnn")


def test_faults_that_are_not_the_files(path):
    with pytest.raises(FileNotFoundError):
        xpnn.load(path.with_name("absent"))
    with pytest.raises(ValueError, match=r"^unknown device"):
        xpnn.load(path, device="gpu")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda d, t: d["layers"][0]["arguments"].update(in_size=10**11), "disagrees"),
        (lambda d, t: d["layers"][3]["arguments"].update(size=10**9), "disagrees"),
        (lambda d, t: d["layers"][0].update(parameters={}), "disagrees"),
        (lambda d, t: d.update(dtype="float64"), "disagrees"),
        (lambda d, t: t.update({"layers.0.weights": np.ones((7, 4), "f")}), "disagrees"),
        (lambda d, t: t.update({"layers.0.weights": np.ones((4, 7), int)}), "not float32"),
        (lambda d, t: t.update({"optimizer.mean.0": np.ones(1, "f")}), "optimizer's state"),
        (lambda d, t: t.pop("layers.0.bias"), "'layers.0.bias', which is missing"),
        (lambda d, t: t.update(spare=np.ones(1)), "no place for the tensor 'spare'"),
        (lambda d, t: d["layers"].append(d["layers"][0]), "two uses"),
        (lambda d, t: d["layers"][1].update(layer="Network"), "unknown layer 'Network'"),
        (lambda d, t: d["training"]["clock"].update(steps=-1), "clock's steps"),
        (lambda d, t: d["training"]["optimizer"]["arguments"].update(lr=-1), "lr must"),
        (lambda d, t: d.pop("loss"), "damaged"),
    ],
)
def test_a_description_that_does_not_fit_is_refused_before_memory_is_taken(edit, reason, path):
    description, tensors = parts(path)
    edit(description, tensors)
    rewrite(path, description, tensors)
    tracemalloc.start()
    try:
        refused(path, reason)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_limits_on_loading(path):
    description = parts(path)[0] | {"training": None}

    def block(name, *layers):
        return {"layer": "Residual", "arguments": {"layers": layers}, "parameters": {}, "id": name}

    doubling = [block("0")]
    doubling += [block(str(i + 1), *[{"same": str(i)}] * 2) for i in range(60)]
    for layers in (doubling, [block("0")] * 10_001):
        rewrite(path, description | {"layers": layers}, {})
        refused(path, "more than 10,000 layers")
    for depth in (101, 100_000):
        save_file({}, path, {"xpnn": '{"version":1,"layers":' + "[" * depth + "]" * depth + "}"})
        refused(path, "nested more than 100")
    rewrite(path, description | {"padding": " " * 2**24}, {})
    refused(path, "the limit is 16,777,216")


def test_what_could_not_be_loaded_is_not_saved(path):
    layer = FCLayer(2, 2)
    for _ in range(31):
        layer = Residual(layer)
    Network([layer]).save(path)
    with pytest.raises(ValueError, match="nested more than 100"):
        Network([Residual(layer)]).save(path)
    with pytest.raises(ValueError, match="more than 10,000 layers"):
        Network([Dropout()] * 10_001).save(path)
    assert repr(xpnn.load(path).layers) == repr([layer])


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


@settings(max_examples=300)
@given(st.data())
def test_any_damage_to_the_description_loads_or_is_a_model_file_error(tmp_path_factory, data):
    description, tensors = parts(FIXTURE)
    every = list(places(description))
    node, key = every[data.draw(st.integers(0, len(every) - 1))]
    node[key] = data.draw(st.sampled_from([None, -1, 10**30, 0.5, "x", [], {}, {"same": "x"}]))
    path = tmp_path_factory.getbasetemp() / "damaged"
    rewrite(path, description, tensors)
    with contextlib.suppress(ModelFileError):
        assert isinstance(xpnn.load(path), Network)
