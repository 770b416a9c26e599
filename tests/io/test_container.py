"""The bytes of the file, against the safetensors library."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from xpnn import ModelFileError
from xpnn.io import container

METADATA = {"xpnn": '{"version":1}'}
TENSORS = {
    f"é {dtype} {shape}": np.random.default_rng(0).integers(0, 99, shape).astype(dtype)
    for dtype in (*container.DTYPES.values(), np.longlong)
    for shape in ((), (0, 2), (3,), (5, 7))
}


def packed(tensors):
    return b"".join(container.pack({}, {name: np.asarray(a) for name, a in tensors.items()}))


def split(content):
    """The tensors' entries and their bytes."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]) | {"__metadata__": None}, end % 8, content[end:]


def test_the_library_reads_what_is_written():
    read = safetensors.numpy.load(packed(TENSORS))
    assert read.keys() == TENSORS.keys()
    for name, array in TENSORS.items():
        assert_array_equal(read[name], array, strict=True)
    floats = {name: a for name, a in TENSORS.items() if a.dtype.kind == "f" and a.ndim}
    ours, theirs = (split(c) for c in (packed(floats), safetensors.numpy.save(floats, METADATA)))
    assert ours == theirs


@pytest.mark.parametrize("order", "CF")
def test_what_the_library_writes_is_read(order, tmp_path):
    arrays = {name: np.asarray(array) for name, array in TENSORS.items()}
    safetensors.numpy.save_file(arrays, tmp_path / "net", METADATA)
    with container.opened(tmp_path / "net") as (_, tensors):
        for name, array in arrays.items():
            tensors.read_into(name, read := np.ones(*tensors.entry(name), order))
            assert_array_equal(read, array, strict=True)


@pytest.mark.skipif(os.name == "nt", reason="Windows does not replace a file that is open")
def test_a_file_replaced_while_it_is_opened_is_read_whole(tmp_path, monkeypatch):
    (old := tmp_path / "old").write_bytes(packed({"a": np.zeros(9)})[:-8])
    (new := tmp_path / "new").write_bytes(packed({"a": np.ones(2)}))
    check = safetensors.safe_open

    def replace_and_check(*arguments, **options):
        if new.exists():
            new.replace(old)
        return check(*arguments, **options)

    monkeypatch.setattr(safetensors, "safe_open", replace_and_check)
    with container.opened(old) as (_, tensors):
        tensors.read_into("a", read := np.zeros(*tensors.entry("a")))
    assert read.tolist() == [1, 1]


def test_a_file_cut_while_it_is_read_is_refused(tmp_path):
    (path := tmp_path / "net").write_bytes(packed({"a": np.ones(100_000)}))

    def read():
        with container.opened(path) as (_, tensors):
            os.truncate(path, 50_000)
            tensors.read_into("a", np.zeros(100_000))

    with pytest.raises(ModelFileError, match="truncated: it ends inside the tensor 'a'"):
        read()
