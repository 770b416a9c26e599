"""From a Python function, through Numba, to an object file that needs no runtime."""

from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types

from xpnn_kernels.cpu.assembly import assembled

# NumPy's error model raises nothing, so no kernel calls back into Python.
_OPTIONS = {"error_model": "numpy", "_nrt": False}

helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)
"""Marks a function that only kernels call."""

large_helper = numba.njit(inline="always", **_OPTIONS)
"""For one with a single caller. Numba would compile its code again for each function above it."""


def object_code(function: Callable[[Any, Any], None], symbol: str) -> bytes:
    """Compile `function(record_address, step)` as the C function `symbol`."""
    llvm.initialize_native_asmparser()
    compiled = numba.cfunc(types.void(types.int64, types.int64), **_OPTIONS)(function)
    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in [*module.functions, *module.global_variables]:
        if value.name == compiled.native_name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"

    # With one entry point left, LLVM can prove Numba's error paths dead and drop them.
    return assembled(module, symbol)
