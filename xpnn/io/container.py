"""The file itself: safetensors, with a JSON description in its metadata, within stated limits."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np
import safetensors

from xpnn.backend.arrays import Shape
from xpnn.errors import ModelFileError
from xpnn.io import disk
from xpnn.io.atomic import Bytes, PathLike
from xpnn.stored import VERSION, require_known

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

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_KEY, _CHECKSUM_KEY = "xpnn", "xpnn_checksum"
_LENGTH_BYTES = 8
_MOST_TRIES = 100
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


def _checksum(entry: dict[str, Any], content: memoryview) -> int:
    """Of a tensor's dtype, shape and bytes."""
    return zlib.crc32(content, zlib.crc32(f"{entry['dtype']}{list(entry['shape'])}".encode()))


def _text_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def pack(description: dict[str, Any], tensors: dict[str, np.ndarray]) -> list[Bytes]:
    """The header, then views of the tensors, which are in rows. Refuses what `opened` would.

    The library would copy them all, or else write a file that it does not sync.
    """
    _require_shallow(description)
    entries, views, checksums, end = {}, [], {}, 0
    # With the widest numbers first, every tensor is aligned.
    for name, array in sorted(tensors.items(), key=lambda item: (-item[1].itemsize, item[0])):
        dtype, span = _DTYPE_NAMES[array.dtype], (end, end + array.nbytes)
        entries[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        end += array.nbytes
        views.append(_bytes_of(array.astype(array.dtype.newbyteorder("<"), copy=False)))
        checksums[name] = _checksum(entries[name], views[-1])
    listed = [checksums[name] for name in sorted(checksums)]
    whole = {"version": VERSION, **description, "checksums": listed}
    text = json.dumps(whole, separators=(",", ":"), allow_nan=False)
    header = {"__metadata__": {_KEY: text, _CHECKSUM_KEY: _text_checksum(text)}, **entries}
    encoded = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    encoded += b" " * (-len(encoded) % _LENGTH_BYTES)
    start = len(encoded).to_bytes(_LENGTH_BYTES, "little")
    _header_length(start)
    return [start + encoded, *views]


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Entry(NamedTuple):
    shape: Shape
    dtype: np.dtype


class Tensors:
    """Their shapes and dtypes can be seen before any is read."""

    def __init__(
        self, file: BufferedReader, entries: dict[str, Any], checksums: list[int] | None
    ) -> None:
        """The file stands at the end of its header."""
        if checksums is not None and len(checksums) != len(entries):
            raise ValueError(
                f"it is damaged: {len(entries)} tensors are there, of {len(checksums)}"
            )
        self._checksums = dict(zip(sorted(entries), checksums or (), strict=False))
        self._file, self._entries, self._start = file, entries, file.tell()
        self.unclaimed = set(entries)

    def entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise ValueError(f"its architecture needs the tensor {name!r}, which is missing")
        if (dtype := self._entries[name]["dtype"]) not in DTYPES:
            raise ValueError(f"the tensor {name!r} has the unsupported dtype {dtype}")
        return Entry(tuple(self._entries[name]["shape"]), DTYPES[dtype])

    def claim(self, name: str) -> Entry:
        """Each is claimed once, so a file cannot ask for more memory than its own size."""
        entry = self.entry(name)
        if name not in self.unclaimed:
            raise ValueError(f"its architecture has two uses for the tensor {name!r}")
        self.unclaimed.remove(name)
        return entry

    def require_claimed(self) -> None:
        if self.unclaimed:
            raise ValueError(
                f"its architecture has no place for the tensor {min(self.unclaimed)!r}"
            )

    def read_into(self, name: str, array: np.ndarray) -> None:
        """`array` has the entry's shape and dtype. If it is in rows, nothing is copied twice."""
        stored = array.dtype.newbyteorder("<")
        is_direct = array.flags.c_contiguous and array.dtype == stored
        rows = array if is_direct else np.empty(array.shape, stored)
        self._file.seek(self._start + self._entries[name]["data_offsets"][0])
        if self._file.readinto(_bytes_of(rows)) != rows.nbytes:
            raise ValueError(f"it is truncated: it ends inside the tensor {name!r}")
        expected = self._checksums.get(name)
        if expected is not None and expected != _checksum(self._entries[name], _bytes_of(rows)):
            raise ValueError(f"it is damaged: the tensor {name!r} does not match its checksum")
        if not is_direct:
            array[...] = rows


def _header(file: BufferedReader) -> dict[str, Any] | None:
    """Checked by the library, which goes by name. None if that has come to mean another file."""
    start, status = file.read(_LENGTH_BYTES + 1), os.fstat(file.fileno())
    size = status.st_size
    if size <= _LENGTH_BYTES:
        raise ValueError(f"it is truncated, or not a model file: it has only {size} bytes")
    if not start.endswith(b"\0\0\0{"):  # the top of the header's length, and its first byte
        raise ValueError("it is not an xpnn model file, nor any safetensors file")
    if size < _LENGTH_BYTES + _header_length(start):
        raise ValueError(f"it is truncated: it ends inside its header, after {size:,} bytes")
    try:
        with safetensors.safe_open(file.name, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        if "not fully covered" in str(error):
            raise ValueError(
                f"it is truncated, or has bytes added: its tensors do not end at byte {size:,}"
            ) from None
        raise ValueError(f"it is damaged: {error}") from None
    if not os.path.samestat(status, os.stat(file.name)):
        return None
    file.seek(_LENGTH_BYTES)
    return json.loads(file.read(_header_length(start)))


def _description(metadata: dict[str, str] | None) -> dict[str, Any]:
    if _KEY not in (metadata := metadata or {}):
        raise ValueError("it is not an xpnn model file, but another program's safetensors file")
    try:
        description = json.loads(metadata[_KEY])
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"it is damaged: its description is not JSON ({error})") from None
    require_known(description["version"])
    has_checksums = description["version"] > 1 or _CHECKSUM_KEY in metadata
    if has_checksums and metadata.get(_CHECKSUM_KEY) != _text_checksum(metadata[_KEY]):
        raise ValueError("it is damaged: its description does not match its checksum")
    _require_shallow(description)
    return description


@contextlib.contextmanager
def opened(path: PathLike) -> Iterator[tuple[dict[str, Any], Tensors]]:
    """Whatever goes wrong inside with the file's contents is raised as `ModelFileError`."""
    name = os.path.expanduser(path)
    try:
        for _ in range(_MOST_TRIES):
            with disk.once_free(lambda: open(name, "rb"), wait=os.name == "nt") as file:
                if (header := _header(file)) is not None:
                    description = _description(header.pop("__metadata__", None))
                    yield description, Tensors(file, header, description.get("checksums"))
                    return
        raise ValueError("it keeps being replaced")
    except ValueError as error:
        raise ModelFileError(f"cannot load {name!r}: {error}") from error
    except (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        reason = f"its description is damaged ({type(error).__name__}: {error})"
        raise ModelFileError(f"cannot load {name!r}: {reason}") from error
