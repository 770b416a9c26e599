"""A product straight from compressed sparse rows, outside any recorded step."""

from typing import Any

import numpy as np

from xpnn.backend.operations import LONGEST_CHAIN, PRODUCT_RUN
from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Memory, address_of, c_function
from xpnn_kernels.cpu.records import SPARSE_MATMUL


def sparse_affine(
    x: Any, matrix: np.ndarray, bias: np.ndarray, is_finite: bool = False
) -> np.ndarray:
    """x @ matrix + bias, in the matrix's dtype, with NaN where the dense product has it.

    `is_finite` is a promise about the matrix, which spares a pass over it.
    """
    out = _of_stored_entries(x, matrix, bias)
    if not is_finite and not (finite := np.isfinite(matrix)).all():
        spoilt = (~finite).astype(np.int64)
        out[(x != 0) @ spoilt < spoilt.sum(axis=0)] = np.nan  # where a zero meets one of them
    return out


def _of_stored_entries(x: Any, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    (rows, depth), cols, dtype = x.shape, matrix.shape[1], matrix.dtype
    assert (depth, bias.shape) == (len(matrix), (cols,))
    x.check_format(full_check=True)  # the kernel trusts the indices
    if depth >= 2**31:  # past the kernel's indices
        return x.astype(dtype) @ matrix + bias
    out, memory = np.empty((rows, cols), dtype), Memory()
    values, matrix, bias = (np.ascontiguousarray(a, dtype) for a in (x.data, matrix, bias))
    columns = np.ascontiguousarray(x.indices, np.int32)
    row_starts = np.ascontiguousarray(x.indptr, np.int64)
    record = memory.record(
        SPARSE_MATMUL,
        rows=rows,
        cols=cols,
        bias=address_of(bias),
        columns=address_of(columns),
        row_starts=address_of(row_starts),
        a=(address_of(values), 0, 0, dtype.itemsize),
        b=(address_of(matrix), 0, cols * dtype.itemsize, dtype.itemsize),
        out=address_of(out),
        block_depth=PRODUCT_RUN,
        totals=memory.totals(0, cols) if depth > LONGEST_CHAIN else 0,
    )
    c_function(kernel("sparse", "sparse_matmul", dtype))(record, 0)
    return out
