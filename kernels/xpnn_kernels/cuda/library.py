"""A kernel's machine code: from the disk cache, else from the compiler."""

import contextlib
import importlib
import math
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from xpnn_kernels.cache import path_for, stored_or_built
from xpnn_kernels.cuda.kernel import Kernel

MODULES = (
    "blocks",
    "copies",
    "depthwise",
    "pointers",
    "products",
    "reframe",
    "table_rows",
    "tokens",
    "windows",
)
_SCALARS = ("float32", "float64", "int32", "int64", "uint32")


def machine_code(kernel: Kernel, capability: tuple[int, int]) -> bytes:
    def build() -> bytes:
        from xpnn_kernels.cuda.compiler import assemble

        ptx = ptx_of(kernel, capability)
        try:
            return assemble(ptx, capability)
        except Exception:  # nvJitLink is missing or too old, which leaves it to the driver
            return ptx.encode()

    return stored_or_built(_path(kernel, capability), build, "GPU")


def discard(kernel: Kernel, capability: tuple[int, int]) -> None:
    """The next request for its code compiles it again."""
    with contextlib.suppress(OSError):
        _path(kernel, capability).unlink()


def _path(kernel: Kernel, capability: tuple[int, int]) -> Path:
    return path_for("cuda", f"{_compiler_version()} {capability} {kernel}", ".cubin")


def ptx_of(kernel: Kernel, capability: tuple[int, int]) -> str:
    from xpnn_kernels.cuda.compiler import to_ptx

    return to_ptx(function_of(kernel), kernel.parameters, kernel.threads, capability)


def function_of(kernel: Kernel) -> Callable[..., None]:
    formulas = {f"formula_{n}": _formula(text) for n, text in enumerate(kernel.formulas)}
    return _define(kernel.text, "kernel", formulas)


@cache
def _compiler_version() -> str:
    return version("numba-cuda")


@cache
def _formula(text: str) -> Callable[..., None]:
    """One function for one text, so that Numba compiles it once for all kernels."""
    from xpnn_kernels.cuda.compiler import routine

    return routine(_define(text, "formula", {}))


def _define(text: str, name: str, names: dict[str, Any]) -> Callable[..., None]:
    """The text is written by `kernel` and `formulas`, from names and numbers of their own."""
    from xpnn_kernels.cuda.compiler import cuda

    scope = {"__name__": __name__, "cuda": cuda, "math": math, **names}
    scope |= {scalar: getattr(np, scalar) for scalar in _SCALARS}
    scope |= {module: importlib.import_module(f"{__package__}.{module}") for module in MODULES}
    exec(text, scope)
    return scope[name]
