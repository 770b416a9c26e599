"""Kernels by name: from this process, else from the disk cache, else from the compiler."""

import ctypes
import importlib
import os
import threading
from functools import cache, partial
from pathlib import Path
from typing import Any

from xpnn_kernels.cache import is_empty, path_for, stored_or_built
from xpnn_kernels.cpu.target import host, llvm
from xpnn_kernels.waiting import interruptibly

_addresses: dict[tuple[object, ...], int] = {}
_lock = threading.Lock()


def kernel(module: str, builder: str, *variant: object) -> int:
    """The address of the kernel that `builder(*variant)`, in the module of that name, defines."""
    key = (module, builder, *variant)
    if key not in _addresses:
        with _lock:
            path = _path(key)
            if not _engine().get_function_address(path.stem):
                build = partial(_compile, module, builder, variant, path.stem)
                code = stored_or_built(path, partial(interruptibly, build), "processor")
                _engine().add_object_file(llvm().ObjectFileRef.from_data(code))
                _engine().finalize_object()
            _addresses[key] = _engine().get_function_address(path.stem)
    return _addresses[key]


def is_cached(module: str, builder: str, *variant: object) -> bool:
    key = (module, builder, *variant)
    return key in _addresses or (not is_empty() and os.path.exists(_path(key)))


def _path(key: tuple[object, ...]) -> Path:
    import llvmlite

    return path_for(str(key[1]), f"{host()} {llvmlite.__version__} {key}", ".o")


@cache
def _engine() -> Any:
    if os.name == "nt":
        system, names = ctypes.CDLL("kernel32"), ("SwitchToThread", "Sleep")
    else:
        system, names = ctypes.CDLL(None), ("sched_yield", "usleep")
    for alias, name in zip(("xpnn_yield", "xpnn_sleep"), names, strict=True):
        llvm().add_symbol(alias, ctypes.cast(system[name], ctypes.c_void_p).value)
    engine = llvm().create_mcjit_compiler(llvm().parse_assembly(""), host().machine())
    # Never freed: a daemon thread may be inside a kernel when the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def _compile(module: str, builder: str, variant: tuple[object, ...], symbol: str) -> bytes:
    if module == "rowwise":  # each new formula needs one, so they do not wait for Numba
        from xpnn_kernels.cpu import rowwise

        return getattr(rowwise, builder)(*variant).object_code(symbol)

    from xpnn_kernels.cpu.compiler import object_code
    from xpnn_kernels.numba_settings import default_settings

    # The module's decorators read them too. The whole kernel is optimised once, at the end.
    with default_settings(optimisation=0):
        build = getattr(importlib.import_module(f"xpnn_kernels.cpu.{module}"), builder)
        return object_code(build(*variant), symbol)


if hasattr(os, "register_at_fork"):  # never fork in the middle of a compilation
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )
