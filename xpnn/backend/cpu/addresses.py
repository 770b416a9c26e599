"""Tensors as the kernels see them: addresses and offsets, in bytes."""

import numpy as np

from xpnn.backend.tensor import Tensor
from xpnn_kernels.cpu.program import address_of


def address(tensor: Tensor) -> int:
    return address_of(tensor.buffer.storage) + tensor.offset * tensor.dtype.itemsize


def matrix(tensor: Tensor) -> tuple[int, int, int, int]:
    """Its last two axes, as a `MATRIX` record. One row serves for every row."""
    size = tensor.dtype.itemsize
    (rows, cols), (row_stride, col_stride) = tensor.shape[-2:], tensor.strides[-2:]
    return (
        address(tensor),
        tensor.step_stride * size,
        row_stride * size if rows > 1 else 0,
        col_stride * size if cols > 1 else size,
    )


def offsets(tensor: Tensor, axes: slice) -> np.ndarray:
    """The offset of each element along some of its axes, in order."""
    table = np.zeros(1, np.int64)
    for size, stride in zip(tensor.shape[axes], tensor.strides[axes], strict=True):
        table = np.add.outer(table, np.arange(size) * (stride * tensor.dtype.itemsize)).reshape(-1)
    return table
