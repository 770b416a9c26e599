"""NumPy or CuPy: which one an array belongs to, and the arrays that users hand in."""

import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from xpnn.backend.dataframes import library_of, to_numpy

Array: TypeAlias = Any
"""A NumPy or CuPy array."""

Shape: TypeAlias = tuple[int, ...]


def get_array_module(array: Any) -> ModuleType:
    """`cupy` for a CuPy array, else `numpy`."""
    cupy = sys.modules.get("cupy")
    return cupy if cupy is not None and isinstance(array, cupy.ndarray) else np


def lies_on_gpu(value: Any) -> bool:
    """Whether it is a CuPy array."""
    return type(value) is not np.ndarray and get_array_module(value) is not np


def card_number(device: str) -> int:
    """Of "cuda" or "cuda:N"."""
    return int(device.partition(":")[2] or 0)


def device_of(array: Array) -> str:
    return f"cuda:{array.device.id}" if lies_on_gpu(array) else "cpu"


def to_host(value: Any) -> Any:
    """A NumPy copy of a CuPy array. Anything else is returned as it is."""
    return value.get() if lies_on_gpu(value) else value


def to_device(array: Array, device: str) -> Array:
    """The array itself if it is on "cpu", "cuda" or "cuda:N" already, and else a copy there."""
    if device == "cpu":
        return to_host(array)
    import cupy

    with cupy.cuda.Device(card_number(device)):
        return cupy.asarray(array)


def beside(array: Array, other: Array) -> Array:
    """The first array, on the device of the second."""
    return to_device(array, device_of(other))


def with_arrays_on(value: Any, device: str) -> Any:
    """Move an array of numbers, or those inside plain lists, tuples and dicts."""
    if "cupy" not in sys.modules:
        return value
    if type(value) in (list, tuple, dict):
        items = list(value.values() if type(value) is dict else value)
        moved = [with_arrays_on(item, device) for item in items]
        if all(new is old for new, old in zip(moved, items, strict=True)):
            return value
        return type(value)(zip(value, moved, strict=True) if type(value) is dict else moved)
    is_numeric = type(value) is np.ndarray and value.dtype.kind in "biufc"
    return to_device(value, device) if is_numeric or lies_on_gpu(value) else value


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
        cupy = sys.modules.get("cupy") if value.is_cuda else None
        value = value.numpy(force=True) if cupy is None else cupy.from_dlpack(value.detach())
    elif is_sparse(value):
        raise TypeError(f"{name} cannot be sparse; pass {name}.toarray()")
    elif hasattr(value, "isna"):  # pandas, whose own missing value is not a number
        value = np.ascontiguousarray(value.to_numpy(na_value=np.nan) if _gaps(value) else value)
    elif library_of(value) is not None:
        value = np.ascontiguousarray(to_numpy(value))
    elif isinstance(value, np.ma.MaskedArray) and value.mask.any():
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        if isinstance(value, list | tuple) and value and lies_on_gpu(value[0]):
            value = [to_host(row) for row in value]
        array = value if lies_on_gpu(value) else np.asarray(value)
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
    if hasattr(type(value), "is_traced"):
        return value.astype(float)
    array = as_real_array(value, name)
    return array if array.dtype == np.float32 else array.astype(np.float64, copy=False)


def squeezed(shape: Shape) -> Shape:
    """Shapes that are equal without their ones hold the same elements in the same order."""
    return tuple(size for size in shape if size != 1)
