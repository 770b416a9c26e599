"""NumPy or CuPy: which one an array belongs to, and the arrays that users hand in."""

import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or CuPy array."""

Shape: TypeAlias = tuple[int, ...]


def get_array_module(array: Any) -> ModuleType:
    """`cupy` for a CuPy array, else `numpy`."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else np


def to_host(array: Array) -> np.ndarray:
    """The array itself, or a NumPy copy of one that is on a GPU."""
    return array if get_array_module(array) is np else array.get(order="A")


def to_device(array: Array, device: str) -> Array:
    """The array itself if it is on "cpu", "cuda" or "cuda:N" already, and else a copy there."""
    if device == "cpu":
        return to_host(array)
    import cupy

    with cupy.cuda.Device(int(device.partition(":")[2] or 0)):
        return cupy.asarray(array)


def is_torch_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def as_real_array(value: Any, name: str) -> Array:
    """An array of real numbers. Arrays and tensors are viewed as they lie, not copied."""
    if is_torch_tensor(value):
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # NumPy has no bfloat16
        value = value.numpy(force=True)
    elif is_sparse(value):
        raise TypeError(f"{name} cannot be sparse; pass {name}.toarray()")
    elif hasattr(value, "isna"):  # pandas, whose own missing value is not a number
        value = np.ascontiguousarray(value.to_numpy(na_value=np.nan) if _gaps(value) else value)
    elif isinstance(value, np.ma.MaskedArray) and value.mask.any():
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        array = get_array_module(value).asarray(value)
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, but its dtype is {array.dtype}")
    return array


def _gaps(table: Any) -> bool:
    return bool(np.any(table.isna()))


def as_float_array(value: Any, name: str) -> Array:
    """float32 stays float32; everything else becomes float64."""
    array = as_real_array(value, name)
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


def squeezed(shape: Shape) -> Shape:
    """Shapes that are equal without their ones hold the same elements in the same order."""
    return tuple(size for size in shape if size != 1)
