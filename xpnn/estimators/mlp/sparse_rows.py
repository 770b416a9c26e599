"""Scaling sparse rows at the cost of the values that they store."""

import copy
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from xpnn.estimators.mlp.scaling import Scaling
from xpnn.layers.rescale import canonical
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Memory, address_of, c_function
from xpnn_kernels.cpu.records import BAD_COLUMN, COLUMN_LINES, STORED_VALUES


class Scaled(NamedTuple):
    x: Any
    """The scaled rows, less a scaled row of zeros."""
    marks: np.ndarray
    """For each stored value, the bits `OUTSIDE_CORE` and `FAR`."""
    every_mark: int

    def rows(self, mark: int) -> np.ndarray:
        """The row of each value that has it."""
        return np.searchsorted(self.x.indptr, np.flatnonzero(self.marks & mark), side="right") - 1

    def marked(self, mark: int, raw: Any) -> Any:
        """The raw rows, with only those of their values that have it."""
        entries = np.flatnonzero(self.marks & mark)
        parts = raw.data[entries], raw.indices[entries], np.searchsorted(entries, raw.indptr)
        return sparse.csr_array(parts, raw.shape)


class SparseScaler:
    def __init__(self, scaling: Scaling, dtype: np.dtype) -> None:
        self.scaling, self._dtype, self._memory = scaling, dtype, Memory()
        self._near_zero = _through_zero(scaling)
        names = "knots", "slopes", "core", "limits"
        self._arrays = {name: np.asarray(getattr(scaling, name), np.float64) for name in names}
        self._lines = self._memory.record(
            COLUMN_LINES,
            cols=len(scaling.median),
            pieces=len(scaling.slopes),
            spans=len(scaling.limits) // 2,
            near_zero=address_of(self._near_zero),
            **{name: (address_of(one), 0, *one.strides) for name, one in self._arrays.items()},
        )

    def __call__(self, x: Any) -> Scaled:
        """x has float32 or float64 values, and no two for one place."""
        values, columns = np.ascontiguousarray(x.data), np.ascontiguousarray(x.indices)
        count = min(len(values), len(columns))
        x = copy.copy(x)  # a tenth of the cost of the constructor
        x.data, marks = np.empty(count, self._dtype), np.zeros(count, np.uint8)
        arrays = map(address_of, (values, columns, x.data, marks))
        record = np.array([(0, self._lines, count, columns.itemsize, *arrays)], STORED_VALUES)
        function = kernel("stored_scaling", "scale_stored", values.dtype, self._dtype)
        c_function(function)(address_of(record), 0)
        if (every_mark := record["every_mark"].item()) & BAD_COLUMN:
            raise ValueError(f"the indices of a sparse X must be from 0 to {x.shape[1] - 1}")
        return Scaled(x, marks, every_mark)


def tidied(x: Any) -> Any:
    """As a `SparseScaler` takes it."""
    return canonical(x if x.data.dtype in (np.float32, np.float64) else x.astype(np.float64))


def _through_zero(scaling: Scaling) -> np.ndarray:
    """For each column: the ends, within `core`, and the slope of zero's piece. It may be empty."""
    knots, core = scaling.knots, scaling.core
    piece, each = (knots[1:-1] < 0).sum(axis=0), np.arange(knots.shape[1])
    low, high = np.maximum(knots[piece, each], core[0]), np.minimum(knots[piece + 1, each], core[1])
    high = np.where((low <= 0) & (high >= 0), high, -np.inf)
    return np.stack([low, high, scaling.slopes[piece, each]], axis=1, dtype=np.float64)
