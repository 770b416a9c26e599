"""Checks on every value of a data set, a piece at a time, so that they take no memory."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from xpnn.backend.arrays import Array, lies_on_gpu, to_host

_PIECE_ELEMENTS = 1 << 16  # stays in cache for a second pass
_GPU_PIECE_ELEMENTS = 1 << 25  # each piece costs a wait for the card


def _pieces(matrix: Array) -> Iterator[tuple[int, Array]]:
    elements = _GPU_PIECE_ELEMENTS if lies_on_gpu(matrix) else _PIECE_ELEMENTS
    rows = max(1, elements // matrix.shape[1])
    return ((start, matrix[start : start + rows]) for start in range(0, len(matrix), rows))


def require(matrix: Array, test: Callable[[Array], Array], demand: str, fault: str = "") -> None:
    """Raise, naming the first row in which `test` fails, and its `fault` or else the element."""
    for start, piece in _pieces(matrix):
        passed = test(piece.view(np.uint8) if piece.dtype == bool else piece)
        if not passed.all():
            row, col = divmod(int(passed.argmin()), matrix.shape[1])
            if fault:
                raise ValueError(f"{demand}, but row {start + row} {fault}")
            place = f"row {start + row}" + (f", column {col}," if matrix.shape[1] > 1 else "")
            value = to_host(piece[row])[col]
            shown = "NaN" if value != value else "infinity" if value == np.inf else value
            raise ValueError(f"{demand}, but {place} holds {shown}")


def require_between(matrix: Array, low: float, high: float, demand: str) -> None:
    """As `require`, at the speed of memory. NaN is between no limits."""
    in_memory_order = matrix.T if matrix.flags.f_contiguous and matrix.shape[1] > 1 else matrix
    pieces = (piece for _, piece in _pieces(in_memory_order))
    if lies_on_gpu(matrix) or not all(
        low <= float(piece.min()) and float(piece.max()) <= high for piece in pieces
    ):
        least, most = np.float64(low), np.float64(high)
        require(matrix, lambda part: (part >= least) & (part <= most), demand)


def require_indices(matrix: Array, count: int, demand: str) -> None:
    """Whole numbers below `count`. The message adds that range to `demand`."""
    if matrix.dtype.kind in "iu" and matrix.size and matrix.min() >= 0 and matrix.max() < count:
        return
    require(
        matrix,
        lambda part: (part >= 0) & (part < count) & (part == part.round()),
        f"{demand} from 0 to {count - 1}",
    )


def require_finite(matrix: Array, name: str, dtype: np.dtype) -> None:
    """Finite once it has been converted to `dtype`, that is."""
    if matrix.dtype.kind == "f":
        largest, called = _limit_and_name(dtype)
        require_between(matrix, -largest, largest, f"{name} must be finite in {called}")


@cache
def _limit_and_name(dtype: np.dtype) -> tuple[float, str]:
    """NumPy takes longer to tell these than to check a small batch."""
    return float(np.finfo(dtype).max), str(dtype)
