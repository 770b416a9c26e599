"""Copying data sets from the host to the current card."""

import contextlib
from collections.abc import Iterator, Sequence

import cupy
import cupyx
import numpy as np

from xpnn.backend.arrays import Array, is_sparse, to_host


def stored_dtype(given: np.dtype, wanted: np.dtype) -> np.dtype:
    """Narrow integers travel as they are; all else is converted on the host."""
    is_narrow = given.kind in "iu" and given.isnative and given.itemsize < wanted.itemsize
    return given if is_narrow else wanted


def row_bytes(matrices: Sequence[Array], dtype: np.dtype) -> int:
    return sum(matrix.shape[1] * stored_dtype(matrix.dtype, dtype).itemsize for matrix in matrices)


def free_bytes() -> int:
    free, _ = cupy.cuda.runtime.memGetInfo()
    pool = cupy.get_default_memory_pool()
    room = free + pool.free_bytes()
    return min(room, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else room


def upload(matrix: np.ndarray, dtype: np.dtype, chunk_bytes: int) -> Array:
    """In chunks, so that converting it never takes much of the host's memory."""
    copy = cupy.empty(matrix.shape, stored_dtype(matrix.dtype, dtype))
    rows = max(1, chunk_bytes // row_bytes([matrix], dtype))
    for start in range(0, len(matrix), rows):
        chunk = np.ascontiguousarray(matrix[start : start + rows], copy.dtype)
        copy[start : start + rows].set(chunk)
        cupy.cuda.get_current_stream().synchronize()  # `set` may still be reading the chunk
    return copy


class _Tray:
    """Room for a chunk of each matrix, in pinned memory and on the card."""

    def __init__(self, rows: int, columns: list[tuple[int, np.dtype]]) -> None:
        self.rows, self.columns = rows, columns
        self.on_host = [cupyx.empty_pinned((rows, cols), dtype) for cols, dtype in columns]
        self.on_card = [cupy.empty((rows, cols), dtype) for cols, dtype in columns]
        # Work that is already queued may be using the memory that the pool has just handed out.
        self.free = cupy.cuda.get_current_stream().record()


class Conveyor:
    """Two trays, so that one is filled and copied while the card works from the other."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._trays: list[_Tray | None] = [None, None]

    @contextlib.contextmanager
    def carrying(self, matrices: Sequence[Array], rows: np.ndarray) -> Iterator[list[Array]]:
        """These rows of each matrix, for the work that is queued inside."""
        columns = [(m.shape[1], stored_dtype(m.dtype, self._dtype)) for m in matrices]
        self._trays.reverse()
        tray, count = self._trays[0], len(rows)
        if tray is None or tray.rows < count or tray.columns != columns:
            tray = self._trays[0] = _Tray(count, columns)
        tray.free.synchronize()
        try:
            for matrix, on_host, on_card in zip(matrices, tray.on_host, tray.on_card, strict=True):
                chosen = matrix[rows]
                on_host[:count] = chosen.toarray() if is_sparse(chosen) else to_host(chosen)
                on_card[:count].set(on_host[:count], self._stream)
        finally:
            self._stream.synchronize()  # waits for the copies alone, while the steps go on
        try:
            yield [on_card[:count] for on_card in tray.on_card]
        finally:
            tray.free = cupy.cuda.get_current_stream().record()
