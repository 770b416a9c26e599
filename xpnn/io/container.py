"""The file itself: safetensors, with a JSON description in its metadata, within stated limits."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from xpnn.backend.arrays import Shape
from xpnn.errors import ModelFileError
from xpnn.io.atomic import PathLike

VERSION = 1
MOST_HEADER_BYTES = 16 << 20
MOST_NESTING = 100
MOST_LAYERS = 10_000

DTYPES = {
    "BOOL": np.dtype(bool),
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}

_KEY = "xpnn"
_LENGTH_BYTES = 8
TOO_MANY_LAYERS = f"the network has more than {MOST_LAYERS:,} layers, which is the limit"
TOO_DEEP = f"the description is nested more than {MOST_NESTING} deep, which is the limit"


def _require_shallow(description: Any) -> None:
    level = [description]
    for _ in range(MOST_NESTING):
        level = [
            item
            for held in level
            for item in (held.values() if type(held) is dict else held)
            if type(item) in (dict, list)
        ]
        if not level:
            return
    raise ValueError(TOO_DEEP)


def _header_length(start: bytes) -> int:
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > MOST_HEADER_BYTES:
        raise ValueError(f"the header has {length:,} bytes; the limit is {MOST_HEADER_BYTES:,}")
    return length


def pack(description: dict[str, Any], tensors: dict[str, np.ndarray]) -> bytes:
    """Refuses what `opened` would."""
    _require_shallow(description)
    text = json.dumps({"version": VERSION, **description}, separators=(",", ":"), allow_nan=False)
    content = safetensors.numpy.save(tensors, {_KEY: text})
    _header_length(content)
    return content


class Entry(NamedTuple):
    shape: Shape
    dtype: np.dtype


class Tensors:
    """Their shapes and dtypes can be seen before any is read."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._names = set(file.keys())
        self.unclaimed = set(self._names)

    def entry(self, name: str) -> Entry:
        if name not in self._names:
            raise ValueError(f"its architecture needs the tensor {name!r}, which is missing")
        view = self._file.get_slice(name)
        if view.get_dtype() not in DTYPES:
            raise ValueError(f"the tensor {name!r} has the unsupported dtype {view.get_dtype()}")
        return Entry(tuple(view.get_shape()), DTYPES[view.get_dtype()])

    def claim(self, name: str) -> Entry:
        """Each is claimed once, so a file cannot ask for more memory than its own size."""
        entry = self.entry(name)
        if name not in self.unclaimed:
            raise ValueError(f"its architecture has two uses for the tensor {name!r}")
        self.unclaimed.remove(name)
        return entry

    def read(self, name: str) -> np.ndarray:
        return self._file.get_tensor(name)


def _open(path: str) -> Any:
    with open(path, "rb") as file:
        start, size = file.read(_LENGTH_BYTES + 1), os.fstat(file.fileno()).st_size
    if size <= _LENGTH_BYTES:
        raise ValueError(f"it is truncated, or not a model file: it has only {size} bytes")
    if not start.endswith(b"\0\0\0{"):  # the top of the header's length, and its first byte
        raise ValueError("it is not an xpnn model file, nor any safetensors file")
    if size < _LENGTH_BYTES + _header_length(start):
        raise ValueError(f"it is truncated: it ends inside its header, after {size:,} bytes")
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        if "not fully covered" in str(error):
            raise ValueError(
                f"it is truncated, or has bytes added: its tensors do not end at byte {size:,}"
            ) from None
        raise ValueError(f"it is damaged: {error}") from None


def _description(metadata: dict[str, str] | None) -> dict[str, Any]:
    if _KEY not in (metadata := metadata or {}):
        raise ValueError("it is not an xpnn model file, but another program's safetensors file")
    try:
        description = json.loads(metadata[_KEY])
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"it is damaged: its description is not JSON ({error})") from None
    version = description["version"]
    if type(version) is not int or version < 1:
        raise ValueError(f"it is damaged: its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, from a newer xpnn; this one reads version "
            f"{VERSION}, so upgrade it"
        )
    _require_shallow(description)
    return description


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[tuple[dict[str, Any], Tensors]]:
    """Whatever goes wrong inside with the file's contents is raised as `ModelFileError`."""
    name = os.path.expanduser(path)
    try:
        with _open(name) as file:
            yield _description(file.metadata()), Tensors(file)
    except ValueError as error:
        raise ModelFileError(f"cannot load {name!r}: {error}") from error
    except (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = f"its description is damaged ({type(error).__name__}: {error})"
        raise ModelFileError(f"cannot load {name!r}: {reason}") from error
