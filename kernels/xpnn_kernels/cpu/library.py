"""Kernels by name: from this process, else from the disk cache, else from the compiler.

Numba's own cache misses edits to a callee in another file, trusts a damaged file, and needs Numba
imported, which takes longer than a small network takes to train. So object files are kept here,
each named by a hash of all that shaped it, and each with a checksum.
"""

import contextlib
import ctypes
import hashlib
import importlib
import logging
import os
import threading
import uuid
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from xpnn_kernels.cpu.target import host

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_addresses: dict[tuple[object, ...], int] = {}
_lock = threading.Lock()


def kernel(module: str, builder: str, *variant: object) -> int:
    """The address of the kernel that `builder(*variant)`, in the module of that name, defines."""
    key = (module, builder, *variant)
    if key not in _addresses:
        with _lock:
            path = _path(key)
            if not _engine().get_function_address(path.stem):
                code = _read(path) or _compile(module, builder, variant, path)
                _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
                _engine().finalize_object()
            _addresses[key] = _engine().get_function_address(path.stem)
    return _addresses[key]


def is_cached(module: str, builder: str, *variant: object) -> bool:
    key = (module, builder, *variant)
    return key in _addresses or os.path.exists(_path(key))


def _path(key: tuple[object, ...]) -> Path:
    digest = hashlib.sha256(f"{_fingerprint()} {key}".encode()).hexdigest()
    return cache_folder() / f"{key[1]}_{digest[:32]}.o"


def cache_folder() -> Path:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    return Path(chosen, "xpnn") if chosen else platformdirs.user_cache_path("xpnn") / "kernels"


@cache
def _fingerprint() -> str:
    digest = hashlib.sha256(f"{host()} {llvmlite.__version__}".encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()


@cache
def _engine() -> llvm.ExecutionEngine:
    if os.name == "nt":
        system, names = ctypes.CDLL("kernel32"), ("SwitchToThread", "Sleep")
    else:
        system, names = ctypes.CDLL(None), ("sched_yield", "usleep")
    for alias, name in zip(("xpnn_yield", "xpnn_sleep"), names, strict=True):
        llvm.add_symbol(alias, ctypes.cast(system[name], ctypes.c_void_p).value)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), host().machine())
    # Never freed: a daemon thread may be inside a kernel when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code = stored[_CHECKSUM_BYTES:]
    return code if stored[:_CHECKSUM_BYTES] == _checksum(path, code) else None


def _compile(module: str, builder: str, variant: tuple[object, ...], path: Path) -> bytes:
    _announce()
    from xpnn_kernels.cpu.compiler import object_code

    build = getattr(importlib.import_module(f"xpnn_kernels.cpu.{module}"), builder)
    code = object_code(build(*variant), path.stem)
    with contextlib.suppress(OSError):  # with nowhere to write, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(_checksum(path, code) + code)
        draft.replace(path)
    return code


@cache
def _announce() -> None:
    logging.getLogger("xpnn").warning(
        "xpnn: compiling kernels for this processor; later runs load them from %s", cache_folder()
    )


if hasattr(os, "register_at_fork"):  # never fork in the middle of a compilation
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
