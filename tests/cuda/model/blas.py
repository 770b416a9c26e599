"""cuBLAS's general matrix product, as its manual describes it: on matrices stored by columns."""

from functools import partial
from itertools import pairwise

import numpy as np

from xpnn.backend.cuda.cublas import SIGNATURES

SUCCESS, INVALID_VALUE, NOT_SUPPORTED = 0, 7, 15
DATA_TYPES = {0: np.dtype("float32"), 1: np.dtype("float64")}
# For each data type, its compute types, and the bits of each input that they may ignore.
DROPPED_BITS = {0: {68: 0, 77: 13, 75: 16}, 1: {70: 0}}


class Library:
    def __init__(self, card):
        self._card, self._stream, self._has_workspace = card, card.default_stream, False

    def __getattr__(self, name):
        def call(*arguments):
            for kind, argument in zip(SIGNATURES[name], arguments, strict=True):
                kind.from_param(argument)
            return getattr(self, f"_{name}")(*arguments)

        if name not in SIGNATURES:
            raise AttributeError(name)
        return call

    def cublasGetStatusName(self, status):
        return f"CUBLAS_STATUS_{status}".encode()

    def _cublasCreate_v2(self, handle):
        handle._obj.value = 1
        return SUCCESS

    def _cublasSetStream_v2(self, handle, stream):
        self._stream, self._has_workspace = self._card.streams[stream], False
        return SUCCESS

    def _cublasSetWorkspace_v2(self, handle, address, size):
        self._card.pointer(address + size - 1, np.dtype(np.uint8))
        self._has_workspace = True
        return SUCCESS

    def _cublasGemmEx(self, *arguments):
        ends = pairwise([0, 7, 10, 13, 14, 17, 19])
        head, a, b, beta, c, tail = (arguments[start:end] for start, end in ends)
        return self._cublasGemmStridedBatchedEx(*head, *a, 0, *b, 0, *beta, *c, 0, 1, *tail)

    def _cublasGemmStridedBatchedEx(self, handle, op_a, op_b, m, n, k, alpha, *rest):
        a, b, beta, c, (count, compute, algorithm) = (
            rest[:4],
            rest[4:8],
            rest[8],
            rest[9:13],
            rest[13:],
        )
        assert handle.value
        assert algorithm == -1
        assert self._has_workspace or not self._stream.is_capturing
        shapes = (k, m) if op_a else (m, k), (n, k) if op_b else (k, n), (m, n)
        if any(
            leading < rows for (_, _, leading, _), (rows, _) in zip((a, b, c), shapes, strict=True)
        ):
            return INVALID_VALUE
        if not a[1] == b[1] == c[1] or compute not in DROPPED_BITS[c[1]]:
            return NOT_SUPPORTED
        dtype, dropped = DATA_TYPES[c[1]], DROPPED_BITS[c[1]][compute]
        assert np.dtype(type(alpha._obj)) == np.dtype(type(beta._obj)) == dtype
        assert (alpha._obj.value, beta._obj.value) == (1, 0)

        def multiply():
            self._card.products += 1
            for entry in range(count):
                left, right, out = map(partial(self._matrix, dtype, entry), (a, b, c), shapes)
                if dropped:
                    left, right = (
                        (x.view(np.uint32) >> dropped << dropped).view(dtype) for x in (left, right)
                    )
                with np.errstate(all="ignore"):
                    out[...] = (left.T if op_a else left) @ (right.T if op_b else right)

        self._stream.queue(multiply)
        return SUCCESS

    def _matrix(self, dtype, entry, operand, shape):
        address, _, leading, stride = operand
        pointer = self._card.pointer(address, dtype)
        start = (pointer.start + entry * stride) * dtype.itemsize
        strides = dtype.itemsize, leading * dtype.itemsize
        return np.ndarray(shape, dtype, pointer.elements, start, strides)  # which checks the bounds
