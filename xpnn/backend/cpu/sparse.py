"""A product straight from compressed sparse rows, outside any recorded step."""

from typing import Any

import numpy as np

from xpnn_kernels.cpu.library import kernel
from xpnn_kernels.cpu.program import Memory, address_of, c_function
from xpnn_kernels.cpu.records import SPARSE_MATMUL


def sparse_affine(x: Any, matrix: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """x @ matrix + bias, in the matrix's dtype."""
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
    )
    c_function(kernel("sparse", "sparse_matmul", dtype))(record, 0)
    return out
