"""cuBLAS through ctypes, since CuPy refuses to call it while a graph is being captured."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

import numpy as np

from xpnn.backend.cuda.cards import NoRoom
from xpnn.backend.cuda.products import Gemm, stored
from xpnn.errors import DeviceError

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper

# From library_types.h and cublas_api.h.
_DATA_TYPES = {"float32": 0, "float64": 1}
_COMPUTE_32F = {"full": 68, "bfloat16": 75, "tf32": 77}
_COMPUTE_64F = 70
_DEFAULT_ALGORITHM = -1
_ALLOC_FAILED = 3
_NO_HANDLE = "cublasCreate_v2", 1

_OPERAND = [c_void_p, c_int, c_int]  # address, data type, leading dimension
_STACK = [*_OPERAND, c_longlong]
_HEAD = [c_void_p, c_int, c_int, c_int, c_int, c_int, c_void_p]  # handle, two ops, m, n, k, alpha
SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [POINTER(c_void_p)],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_HEAD, *_OPERAND, *_OPERAND, c_void_p, *_OPERAND, c_int, c_int],
    "cublasGemmStridedBatchedEx": [
        *_HEAD,
        *_STACK,
        *_STACK,
        c_void_p,
        *_STACK,
        c_int,
        c_int,
        c_int,
    ],
}


@cache
def library() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    loaded = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    for name, arguments in SIGNATURES.items():
        getattr(loaded, name).argtypes = arguments
    loaded.cublasGetStatusName.restype = c_char_p
    return loaded


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        message = f"{name} failed: {library().cublasGetStatusName(status).decode()}"
        # Making a handle is where a full card shows, and cuBLAS then often says only this.
        is_short = status == _ALLOC_FAILED or (name, status) == _NO_HANDLE
        raise NoRoom(f"{message}.") if is_short else DeviceError(message)


class Handle:
    """Belongs to the card that is current when it is made. One thread may use it at a time."""

    def __init__(self) -> None:
        self._handle = c_void_p()
        _call("cublasCreate_v2", byref(self._handle))

    def direct(self, stream: int, workspace: int) -> None:
        """With a workspace of ours, cuBLAS allocates nothing inside a graph."""
        _call("cublasSetStream_v2", self._handle, stream)  # first, as it resets the workspace
        _call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)

    def multiply(self, gemm: Gemm, addresses: list[int], precision: str) -> None:
        """`addresses` are those of a, b and out.

        cuBLAS reads matrices by columns, so to it ours are transposed: it is asked for bᵀ aᵀ.
        """
        dtype, is_stack = gemm.out.dtype, gemm.out.ndim == 3
        operands, transposes = [], []
        for tensor, address in zip((gemm.a, gemm.b, gemm.out), addresses, strict=True):
            form = stored(tensor)
            assert form is not None
            stride = tensor.strides[:1] if is_stack else ()
            operands.append((address, _DATA_TYPES[dtype.name], form.leading, *stride))
            transposes.append(int(form.by_columns))
        (a, b, out), (rows, cols) = operands, gemm.out.shape[-2:]
        real = ctypes.c_float if dtype == np.float32 else ctypes.c_double
        _call(
            "cublasGemmStridedBatchedEx" if is_stack else "cublasGemmEx",
            *(self._handle, transposes[1], transposes[0], cols, rows, gemm.a.shape[-1]),
            *(byref(real(1)), *b, *a, byref(real(0)), *out),
            *gemm.out.shape[:-2],
            _COMPUTE_32F[precision] if dtype == np.float32 else _COMPUTE_64F,
            _DEFAULT_ALGORITHM,
        )
